//! The inputs of `embed`, `rerank` and `classify`.

use clap::Args;

#[derive(Args)]
pub struct Texts {
    /// One or more texts; repeatable. Write one that starts with a hyphen as --text=TEXT
    #[arg(long, required = true, num_args = 1..)]
    pub text: Vec<String>,
    /// Cut a long text as sentence-transformers does, where it would be refused
    #[arg(long)]
    pub truncate: bool,
}
