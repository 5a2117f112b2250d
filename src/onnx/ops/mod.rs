//! The table of ONNX ops. docs/operators.md is generated from it.

mod activation;
mod attention;
mod blocks;
mod columns;
mod control;
mod conv;
mod einsum;
mod elementwise;
mod experts;
mod fourier;
mod gather;
mod generate;
mod grouped_attention;
mod linear_attention;
mod loss;
mod matmul;
mod narrow;
mod nbits;
mod norm;
mod pack;
mod pool;
mod qlinear;
mod quantize;
mod random;
mod recurrent;
mod reduce;
mod resize;
pub mod rotary;
mod sample;
mod scatter;
mod scores;
mod select;
mod sequence;
mod shape;
mod signal;
mod slice;
mod window;

use std::collections::HashMap;
use std::sync::{LazyLock, OnceLock};

use lanecast_base::{Result, parts};
use lanecast_io::format::onnx::NodeProto;

use super::call::{Call, Outputs};

/// A later opset may change what an op means.
const NEWEST_OPSET: i64 = 29;

const MICROSOFT: &str = "com.microsoft";

/// A row of the manual's table.
type OpFamily = (&'static str, &'static [&'static [Operator]]);

const COMMON: &[OpFamily] = &[
    ("Elementwise", &[elementwise::OPS, activation::OPS]),
    ("Reductions", &[reduce::OPS]),
    ("Shapes", &[shape::OPS, slice::OPS, generate::OPS]),
    ("Indexing", &[gather::OPS, scatter::OPS]),
    ("Matrix multiplication", &[matmul::OPS]),
    ("Convolution, pooling and resizing", &[conv::OPS, pool::OPS, resize::OPS]),
    ("Normalization", &[norm::OPS]),
    ("Attention", &[attention::OPS, grouped_attention::OPS, rotary::OPS]),
    ("Quantization", &[quantize::OPS, blocks::OPS]),
    ("Control flow", &[control::OPS]),
];

/// Most transformers and convolutional networks use none of these, so a page fetches them on demand.
const RARE: &[OpFamily] = &[
    ("Selection", &[select::OPS]),
    ("Einsum and experts", &[einsum::OPS, experts::OPS]),
    ("Grids and regions", &[sample::OPS]),
    ("Recurrence", &[recurrent::OPS, linear_attention::OPS]),
    ("Signals", &[signal::OPS]),
    ("Random numbers", &[random::OPS]),
    ("Losses", &[loss::OPS]),
    ("Packing and other quantized ops", &[qlinear::OPS, pack::OPS]),
    ("Sequences", &[sequence::OPS]),
];

/// By domain and name.
type OpIndex = HashMap<(&'static str, &'static str), &'static Operator>;

static COMMON_INDEX: LazyLock<OpIndex> = LazyLock::new(|| index(COMMON));
static RARE_INDEX: OnceLock<OpIndex> = OnceLock::new();

pub struct Operator {
    domain: &'static str,
    name: &'static str,
    pub lower: fn(&mut Call) -> Outputs,
    /// For the manual: where it falls short of its definition, or does what a user would not expect.
    #[cfg_attr(not(test), expect(dead_code))]
    note: &'static str,
}

const fn standard(name: &'static str, lower: fn(&mut Call) -> Outputs) -> Operator {
    Operator { domain: "", name, lower, note: "" }
}

const fn microsoft(name: &'static str, lower: fn(&mut Call) -> Outputs) -> Operator {
    Operator { domain: MICROSOFT, ..standard(name, lower) }
}

impl Operator {
    const fn note(self, note: &'static str) -> Self {
        Self { note, ..self }
    }
}

fn index(families: &[OpFamily]) -> OpIndex {
    let operators = families.iter().flat_map(|(_, tables)| tables.iter().copied().flatten());
    operators.map(|operator| ((operator.domain, operator.name), operator)).collect()
}

/// Lets `find` see the rare ops too.
pub async fn load_rare() -> Result<()> {
    let load = async || {
        RARE_INDEX.get_or_init(|| index(RARE));
        Ok(())
    };
    parts::operators(load).await
}

pub fn find(node: &NodeProto, opset: Option<i64>) -> Option<&'static Operator> {
    let newest = if node.domain.is_empty() { NEWEST_OPSET } else { 1 };
    // onnxruntime lets a model leave out the import of its own domain.
    let opset = opset.or((node.domain == MICROSOFT).then_some(1))?;
    let look_up =
        |index: &HashMap<(&str, &str), &'static Operator>| index.get(&(&node.domain[..], &node.op[..])).copied();
    look_up(&COMMON_INDEX).or_else(|| look_up(RARE_INDEX.get()?)).filter(|_| opset <= newest)
}

#[cfg(test)]
mod tests {
    use std::fmt::Write;

    use super::*;

    fn tables() -> String {
        let mut text = String::from("| Family | `ai.onnx` | `com.microsoft` |\n|---|---|---|\n");
        let mut notes = String::from("| Op | Note |\n|---|---|\n");
        for (family, tables) in COMMON.iter().chain(RARE) {
            let mut operators: Vec<_> = tables.iter().copied().flatten().collect();
            operators.sort_by_key(|operator| (operator.name, operator.domain));
            let [standard, microsoft] = ["", MICROSOFT].map(|domain| {
                let names = operators.iter().filter(|operator| operator.domain == domain).map(|operator| operator.name);
                names.collect::<Vec<_>>().join(", ")
            });
            writeln!(text, "| {family} | {standard} | {microsoft} |").unwrap();
            for Operator { domain, name, note, .. } in
                operators.into_iter().filter(|operator| !operator.note.is_empty())
            {
                writeln!(notes, "| {}{name} | {note} |", if domain.is_empty() { "" } else { "`com.microsoft` " })
                    .unwrap();
            }
        }
        format!("\nOpsets 7 to {NEWEST_OPSET}.\n\n{text}\n{notes}")
    }

    #[test]
    fn the_manual_lists_the_table() {
        const MARK: &str =
            "<!-- Generated from src/onnx/ops/ by `UPDATE_DOCS=1 cargo test -p lanecast-onnx the_manual`. -->\n";
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/operators.md");
        let page = std::fs::read_to_string(path).unwrap();
        let expected = [page.split_once(MARK).unwrap().0, MARK, &tables()].concat();
        match std::env::var_os("UPDATE_DOCS") {
            Some(_) => std::fs::write(path, expected).unwrap(),
            None => assert_eq!(page, expected, "run `UPDATE_DOCS=1 cargo test -p lanecast-onnx the_manual`"),
        }
    }
}
