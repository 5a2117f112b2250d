//! Rewrites a regular expression from Oniguruma's dialect, which tokenizers use, into JavaScript's.

use std::iter::Peekable;
use std::str::Chars;

const WORD: &str = r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}";

type Source<'a> = Peekable<Chars<'a>>;

/// What is neither rewritten nor refused here means the same in both, or JavaScript's engine refuses it.
pub fn translate(source: &str) -> Result<String, &'static str> {
    let (mut source, mut out) = (source.chars().peekable(), String::new());
    // Where the last thing that can be repeated starts, and each open group with whether case is ignored around it.
    let (mut atom, mut groups, mut ignores_case) = (0, Vec::new(), false);
    while let Some(character) = source.next() {
        if !"?*+{".contains(character) {
            atom = out.len();
        }
        match character {
            // Outside a class, Oniguruma takes Latin-1's other numbers for letters too.
            '\\' if skip(&mut source, "w") => out += &format!("[{WORD}¹²³¼½¾]"),
            '\\' => out += &format!("[{}]", escape(&mut source)?),
            '[' => out += &class(&mut source, ignores_case)?,
            '(' => {
                groups.push((atom, ignores_case));
                let kinds = ["?i:", "?:", "?=", "?!", "?<=", "?<!"];
                let kind = kinds.into_iter().find(|kind| skip(&mut source, kind));
                ignores_case |= kind == Some("?i:");
                out += &format!("({}", kind.filter(|&kind| kind != "?i:").unwrap_or("?:"));
            }
            ')' => {
                (atom, ignores_case) = groups.pop().ok_or("a group is never opened")?;
                out.push(')');
            }
            // A lookahead does not backtrack either.
            '?' | '*' | '+' if skip(&mut source, "+") => {
                let (repeated, name) = (out.split_off(atom), source.clone().count());
                out += &format!(r"(?=(?<p{name}>{repeated}{character}))\k<p{name}>");
            }
            '.' => out += r"[^\n]",
            '^' => out += r"(?<![^\n])",
            '$' => out += r"(?![^\n])",
            letter if ignores_case && letter.is_alphabetic() => out += &format!("[{}]", cases(letter)?),
            other => out.push(other),
        }
    }
    Ok(out)
}

fn skip(source: &mut Source, text: &str) -> bool {
    source.clone().take(text.len()).eq(text.chars()) && source.nth(text.len() - 1).is_some()
}

/// What follows `[`. A class inside it adds its members.
fn class(source: &mut Source, ignores_case: bool) -> Result<String, &'static str> {
    let (mut out, mut depth) = (String::from(if skip(source, "^") { "[^" } else { "[" }), 1);
    while depth > 0 {
        match (source.next().ok_or("a class is never closed")?, source.peek()) {
            ('[', Some('^' | ':')) | ('&', Some('&')) => return Err("it has arithmetic on classes"),
            ('-', _) if ignores_case => return Err("it ignores the case of a range"),
            ('[', _) => depth += 1,
            (']', _) => depth -= 1,
            ('\\', _) => out += &escape(source)?,
            (letter, _) if ignores_case && letter.is_alphabetic() => out += &cases(letter)?,
            (other, _) => out.push(other),
        }
    }
    Ok(out + "]")
}

/// What follows a backslash, as members of a class.
fn escape(source: &mut Source) -> Result<String, &'static str> {
    let letter = source.next().ok_or("it ends in a backslash")?;
    let braced = ("pPx".contains(letter) && skip(source, "{"))
        .then(|| source.by_ref().take_while(|&character| character != '}').collect::<String>());
    Ok(match (letter, braced) {
        ('s', _) => r"\p{White_Space}".into(),
        ('S', _) => r"\P{White_Space}".into(),
        ('d', _) => r"\p{Nd}".into(),
        ('D', _) => r"\P{Nd}".into(),
        ('w', _) => WORD.into(),
        ('p' | 'P', Some(category)) if category.len() <= 2 => format!(r"\{letter}{{{category}}}"),
        ('p' | 'P', Some(script)) => format!(r"\{letter}{{Script={script}}}"),
        ('x', Some(code)) => format!(r"\u{{{code}}}"),
        ('x', None) => format!(r"\x{}", source.take(2).collect::<String>()),
        ('u', _) => format!(r"\u{}", source.take(4).collect::<String>()),
        ('t' | 'n' | 'v' | 'f' | 'r', _) => format!(r"\{letter}"),
        _ if letter.is_ascii_alphanumeric() => return Err("it has an unknown escape"),
        _ => format!(r"\u{{{:x}}}", u32::from(letter)),
    })
}

/// All that fold to the same letter, among them the long s and the Kelvin sign.
fn cases(letter: char) -> Result<String, &'static str> {
    Ok(match letter.to_ascii_lowercase() {
        's' => "sS\u{17f}".into(),
        'k' => "kK\u{212a}".into(),
        small @ 'a'..='z' => [small, small.to_ascii_uppercase()].iter().collect(),
        _ => return Err("it ignores the case of a letter beyond ASCII"),
    })
}
