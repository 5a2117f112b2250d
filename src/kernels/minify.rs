//! Takes the comments and the indentation out of a shader while the crate compiles, which keeps them out of the
//! package.

/// As much of the result as fits, and its whole length.
pub const fn minify<const ROOM: usize>(source: &str) -> ([u8; ROOM], usize) {
    let mut rest = source.as_bytes();
    let mut kept = [0; ROOM];
    let mut length = 0;
    let mut is_comment = false;
    let mut is_blank = true;
    while let [byte, later @ ..] = rest {
        is_comment = *byte != b'\n' && (is_comment || matches!(rest, [b'/', b'/', ..]));
        if !(is_comment || is_blank && byte.is_ascii_whitespace()) {
            if length < ROOM {
                kept[length] = *byte;
            }
            length = length + 1;
            is_blank = *byte == b'\n';
        }
        rest = later;
    }
    (kept, length)
}

/// A file of `wgsl/`, by the parts of its name.
macro_rules! wgsl {
    ($($path:literal),*) => {{
        use $crate::minify::minify;
        const SOURCE: &str = include_str!(concat!("../../wgsl/", $($path,)* ".wgsl"));
        const BYTES: &[u8] = &minify::<{ minify::<0>(SOURCE).1 }>(SOURCE).0;
        const TEXT: &str = if let Ok(text) = str::from_utf8(BYTES) { text } else { unreachable!() };
        TEXT
    }};
}

/// One for matrix units. No browser offers those, so no page downloads it.
macro_rules! matrix_wgsl {
    ($path:literal) => {
        if cfg!(target_arch = "wasm32") { "" } else { $crate::minify::wgsl!($path) }
    };
}

pub(super) use {matrix_wgsl, wgsl};

#[test]
fn only_code_stays() {
    let (kept, length) = minify::<99>("// a\n\nfn f() {\n    // b\n    g(1 / 2); // c\n}\n");
    assert_eq!(&kept[..length], b"fn f() {\ng(1 / 2); \n}\n");
}
