//! Prompt lookup: guesses that the sequence goes on as it did after an earlier occurrence of its last few tokens.
//! <https://github.com/apoorvumang/prompt-lookup-decoding>

use super::{Guess, Mean};

/// How often a guess is right at first, by the length of its match. The last is for all longer ones too.
const PRIORS: [f32; 8] = [0.15, 0.35, 0.55, 0.7, 0.78, 0.82, 0.86, 0.9];

/// The same for short matches whose last token has occurred only once, as in a name or a number.
const RARE_PRIORS: [f32; 3] = [0.4, 0.68, 0.8];

/// As many guesses as a prior counts for.
const PRIOR_WEIGHT: f32 = 4.0;

/// Longer matches are not told apart, which bounds the search.
const LONGEST_MATCH: usize = 32;

/// A copy that has been broken off by an edit is likely to go on within this many tokens of its source.
const NEARBY: usize = 12;

pub struct Lookup {
    chances: [Mean; PRIORS.len()],
    rare_chances: [Mean; RARE_PRIORS.len()],
    /// The best match, once it has been sought for the sequence as it is.
    found: Option<Option<Match>>,
    /// Where the last long match would have gone on.
    source: usize,
}

#[derive(Clone, Copy)]
struct Match {
    /// The position of the token that followed it.
    next: usize,
    /// Its length, or more if it is where a copy broke off.
    strength: usize,
    is_rare: bool,
}

impl Default for Lookup {
    fn default() -> Self {
        let mean = |prior| Mean::new(prior, PRIOR_WEIGHT);
        Self { chances: PRIORS.map(mean), rare_chances: RARE_PRIORS.map(mean), found: None, source: 0 }
    }
}

impl Lookup {
    /// For the next `count` tokens, or none.
    pub fn guesses(&mut self, tokens: &[u32], count: usize) -> Vec<Guess> {
        let Some(Match { next, strength, is_rare }) = self.find(tokens) else { return Vec::new() };
        // A match may overlap the end, as when a few tokens repeat.
        let guesses = tokens[next..].iter().cycle().zip(strength..).take(count);
        guesses.map(|(&token, strength)| Guess { token, chance: self.chance(strength, is_rare).value }).collect()
    }

    /// Hears of the token that follows `tokens`, whether or not it was drafted.
    pub fn learn(&mut self, tokens: &[u32], token: u32) {
        let found = self.find(tokens);
        self.found = None;
        let Some(Match { next, strength, is_rare }) = found else { return };
        let is_right = tokens[next] == token;
        self.chance(strength, is_rare).add(is_right.into());
        if is_right && strength >= 3 {
            self.source = next + 1;
        }
    }

    fn chance(&mut self, strength: usize, is_rare: bool) -> &mut Mean {
        let rare = self.rare_chances.get_mut(strength - 1).filter(|_| is_rare);
        rare.unwrap_or(&mut self.chances[strength.min(PRIORS.len()) - 1])
    }

    /// The longest match. Of equals, the nearest to the last copy, or else the latest.
    fn find(&mut self, tokens: &[u32]) -> Option<Match> {
        let source = self.source;
        *self.found.get_or_insert_with(|| {
            let (&last, earlier) = tokens.split_last()?;
            let ends = (1..).zip(earlier).filter(|&(_, &token)| token == last);
            let is_rare = ends.clone().nth(1).is_none();
            let matches = ends.map(|(next, _)| {
                let pairs = tokens[..next].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
                let length = pairs.take_while(|(a, b)| a == b).count();
                let is_nearby = source > 0 && (source..source + NEARBY).contains(&next);
                Match { next, strength: length + 2 * usize::from(is_nearby), is_rare }
            });
            let distance =
                |found: &Match| if source > 0 { found.next.abs_diff(source) } else { tokens.len() - found.next };
            matches.max_by_key(|found| (found.strength, std::cmp::Reverse(distance(found))))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn guess(lookup: &mut Lookup, text: &str, count: usize) -> String {
        let tokens = Vec::from_iter(text.chars().map(u32::from));
        lookup.guesses(&tokens, count).iter().flat_map(|guess| char::from_u32(guess.token)).collect()
    }

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(guess(&mut Lookup::default(), "abc123 xbc456 abc", 3), "123");
        assert_eq!(guess(&mut Lookup::default(), "abc123 xbc456 ybc", 3), "456");
        assert_eq!(guess(&mut Lookup::default(), "xabab", 5), "ababa");
        assert_eq!(guess(&mut Lookup::default(), "abc", 3), "");
    }

    #[test]
    fn a_copy_goes_on_after_an_edit() {
        let text = "012345x-67 and many more letters -89: 012345y-";
        let tokens = Vec::from_iter(text.chars().map(u32::from));
        let mut lookup = Lookup::default();
        (38..tokens.len()).for_each(|known| lookup.learn(&tokens[..known], tokens[known]));
        assert_eq!(guess(&mut lookup, text, 2), "67");
    }
}
