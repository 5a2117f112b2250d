//! A store in memory.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use async_trait::async_trait;

use crate::error::Result;
use crate::report::Reporter;
use crate::source::{Cache, Store};

#[derive(Default)]
pub struct Entries(pub RefCell<HashMap<String, Vec<u8>>>);

#[async_trait(?Send)]
impl Store for Entries {
    async fn get(&self, path: &str) -> Option<Vec<u8>> {
        self.0.borrow().get(path).cloned()
    }

    async fn put(&self, path: &str, parts: &[&[u8]]) -> Result<()> {
        self.0.borrow_mut().insert(path.into(), parts.concat());
        Ok(())
    }

    async fn list(&self, folder: &str) -> Vec<(String, u64)> {
        let (entries, folder) = (self.0.borrow(), format!("{folder}/"));
        entries
            .iter()
            .filter_map(|(path, data)| Some((path.strip_prefix(&folder)?.into(), data.len() as u64)))
            .collect()
    }

    async fn remove(&self, path: &str) -> Result<()> {
        self.0.borrow_mut().retain(|own, _| own != path && !own.starts_with(&format!("{path}/")));
        Ok(())
    }
}

impl Entries {
    pub fn cache(self: &Rc<Self>) -> Cache {
        Cache::new(self.clone(), Reporter::new(|_| {}))
    }
}
