//! Shares out the room in the KV caches among the slots. Each has one stretch of tokens, in the order of the slots, so
//! that no kernel needs a block table. When one outgrows its stretch, the later ones move.

use lanecast_base::{Result, error};

/// The caches start with room for this many tokens, and a slot's room grows by at least as many.
pub const SPARE_TOKENS: usize = 1024;

/// A slot's part of each cache, in tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Region {
    pub base: usize,
    pub room: usize,
    /// How much of the room must be kept.
    pub used: usize,
    /// The most tokens that its sequence has had. A ring has overwritten accordingly many.
    pub written: usize,
}

impl Region {
    pub fn end(&self) -> usize {
        self.base + self.room
    }
}

/// The regions once `slot` has room for `tokens`. It grows by a sixteenth, so that little is unused, but not beyond
/// `context`. `most` tells how many of the wanted tokens all slots may have together.
pub fn grown(
    regions: &[Region],
    slot: usize,
    tokens: usize,
    context: usize,
    most: &dyn Fn(usize) -> usize,
) -> Result<Vec<Region>> {
    let mut grown = regions.to_vec();
    grown[slot].used = tokens;
    grown[slot].room = (tokens + SPARE_TOKENS.max(tokens / 16)).min(context).max(tokens);
    grown.iter_mut().filter(|region| region.used == 0).for_each(|region| region.room = 0);
    let wanted = grown.iter().map(|region| region.room).sum();
    let most = most(wanted).max(tokens);
    if most < wanted {
        let used: usize = grown.iter().map(|region| region.used).sum();
        let spare = most.checked_sub(used).ok_or_else(|| {
            error!(OutOfMemory, "the conversations have {used} tokens together, and the KV cache holds {most}")
        })?;
        let each = spare / grown.iter().filter(|region| region.used > 0).count();
        grown.iter_mut().for_each(|region| region.room = region.room.min(region.used + each));
    }
    let mut base = 0;
    for region in &mut grown {
        region.base = base;
        base += region.room;
    }
    Ok(grown)
}

/// The slots that must move, in an order in which none overwrites another that has yet to.
pub fn moves(old: &[Region], new: &[Region]) -> Vec<usize> {
    let down = (0..old.len()).filter(|&slot| new[slot].base < old[slot].base);
    let up = (0..old.len()).rev().filter(|&slot| new[slot].base > old[slot].base);
    down.chain(up).collect()
}

#[test]
fn each_slot_keeps_its_tokens_within_the_limit() {
    const LIMIT: usize = 9000;
    let mut rng = fastrand::Rng::with_seed(0);
    let mut regions = vec![Region::default(); 5];
    let mut cache = vec![(0, 0); LIMIT];
    let mut refusals = 0;
    for _ in 0..400 {
        let slot = rng.usize(..regions.len());
        let tokens = regions[slot].used + rng.usize(1..900);
        let others = regions.iter().map(|region| region.used).sum::<usize>() - regions[slot].used;
        let Ok(new) = grown(&regions, slot, tokens, LIMIT, &|wanted| wanted.min(LIMIT)) else {
            assert!(others + tokens > LIMIT);
            refusals += 1;
            regions[slot].used = 0;
            continue;
        };
        for moved in moves(&regions, &new) {
            let Region { base, used, .. } = regions[moved];
            cache.copy_within(base..base + used, new[moved].base);
        }
        (regions[slot].used..tokens).for_each(|token| cache[new[slot].base + token] = (slot, token));
        regions = new;
        for (slot, region) in regions.iter().enumerate() {
            assert!(
                region.used <= region.room && (0..region.used).all(|token| cache[region.base + token] == (slot, token))
            );
        }
    }
    assert!(refusals > 10);
}
