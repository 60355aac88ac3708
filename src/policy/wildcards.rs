//! Matches a name against all patterns that have a `*` inside a label, in one pass over the name.

use std::collections::BTreeMap;

/// A trie of patterns, read from right to left and run as a nondeterministic automaton.
///
/// Each byte of a name visits a node at most once, so nothing backtracks, and it visits only the
/// nodes whose patterns have matched so far. Node 0 is the root.
#[derive(Clone, Debug, Default)]
pub(super) struct WildcardTrie {
    /// Maps a node and a pattern byte to the child node.
    edges: BTreeMap<(usize, u8), usize>,
    /// The pattern that ends at each final node.
    patterns: BTreeMap<usize, String>,
}

impl WildcardTrie {
    /// `pattern` must not contain `**`. If it starts with a dot, any labels may precede it.
    pub(super) fn insert(&mut self, pattern: &str) {
        let last_node = pattern.bytes().rev().fold(0, |node, byte| {
            let new_node = self.edges.len() + 1;
            *self.edges.entry((node, byte)).or_insert(new_node)
        });
        self.patterns.insert(last_node, pattern.to_owned());
    }

    /// Whether some pattern matches `name` and passes `predicate`.
    pub(super) fn any(&self, name: &str, predicate: impl Fn(&str) -> bool) -> bool {
        if self.edges.is_empty() {
            return false;
        }
        let get_child = |node, byte| self.edges.get(&(node, byte)).copied();
        // A state is a node, and whether a `*` leads to it. No pattern ends with a `*`.
        let (mut states, mut next_states) = (vec![(0, false)], Vec::new());
        for (index, byte) in name.bytes().enumerate().rev() {
            for (node, is_wildcard) in states.drain(..) {
                if is_wildcard && byte != b'.' {
                    next_states.push((node, true));
                }
                if let Some(child) = get_child(node, byte) {
                    next_states.push((child, false));
                    next_states.extend(get_child(child, b'*').map(|node| (node, true)));
                }
            }
            next_states.sort_unstable();
            next_states.dedup();
            states.append(&mut next_states);
            let mut matches = states
                .iter()
                .filter_map(|(node, _)| self.patterns.get(node));
            if (index == 0 || byte == b'.') && matches.any(|pattern| predicate(pattern)) {
                return true;
            }
        }
        false
    }
}
