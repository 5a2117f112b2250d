//! The embeddings of recent files, so that a conversation has each encoded once.

use std::cell::RefCell;
use std::rc::Rc;

use lanecast_base::Result;
use lanecast_media::image::Size;
use lanecast_text::{Attachment, CacheScope, Embeddings};
use sha2::{Digest, Sha256};

/// Of those that are kept beside the ones that some prompt still holds.
const KEPT_FLOATS: usize = 1 << 24;

/// The one used last is last.
#[derive(Default)]
pub struct EmbeddingCache(RefCell<Vec<Rc<Attachment>>>);

impl EmbeddingCache {
    /// `encode` gives an attachment's size and embeddings.
    pub async fn get(
        &self,
        file: &[u8],
        scope: CacheScope,
        encode: impl Future<Output = Result<(Size, Embeddings)>>,
    ) -> Result<Rc<Attachment>> {
        let digest: [u8; 32] = Sha256::new().chain_update(scope).chain_update(file).finalize().into();
        let known = self.0.borrow_mut().extract_if(.., |known| known.digest == digest).next();
        let attachment = match known {
            Some(attachment) => attachment,
            None => {
                let (size, embeddings) = encode.await?;
                Rc::new(Attachment { digest, size, embeddings })
            }
        };
        let mut all = self.0.borrow_mut();
        let mut spare = 0;
        all.push(attachment.clone());
        for index in (0..all.len()).rev() {
            spare += if Rc::strong_count(&all[index]) > 1 {
                0
            } else {
                all[index].embeddings.tokens() * all[index].embeddings.width
            };
            if spare > KEPT_FLOATS && Rc::strong_count(&all[index]) == 1 {
                all.remove(index);
            }
        }
        Ok(attachment)
    }
}

#[test]
fn a_file_is_remembered_only_within_its_scope() {
    let cache = EmbeddingCache::default();
    let embedding = |scope, value: f32| {
        let encode =
            async move { Ok(([1, 1], Embeddings::new(1, vec![(lanecast_backend::Data::of(&[value]), 0..1)]))) };
        pollster::block_on(cache.get(b"file", [scope; 32], encode)).unwrap().embeddings.values()[0]
    };
    assert_eq!([embedding(0, 1.0), embedding(1, 2.0), embedding(0, 3.0)], [1.0, 2.0, 1.0]);
}
