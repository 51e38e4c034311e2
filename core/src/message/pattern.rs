//! Event patterns, and matching subjects against them.

use std::{fmt, str::FromStr};

use foldhash::HashMap;
use serde::{Deserialize, Deserializer, Serialize, de};
use smol_str::SmolStr;

use super::subject::{check_segments, first_segment, misnamed};
use crate::{Error, Result, Subject};

/// A subject in which a `*` segment stands for one or more segments.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
pub struct Pattern(SmolStr);

impl Pattern {
    /// Checks `text` as a subject, except that whole segments may be `*`.
    pub fn new(text: &str) -> Result<Self> {
        check_segments("pattern", text)?;
        if text.split('.').any(|segment| segment != "*" && segment.contains('*')) {
            return Err(misnamed("pattern", text, "`*` must be a whole segment, as in `order.*`"));
        }
        Ok(Self(text.into()))
    }

    /// The pattern as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The first segment of every subject that matches, or `None` if it can be any.
    pub fn first_segment(&self) -> Option<&str> {
        Some(first_segment(&self.0)).filter(|segment| *segment != "*")
    }

    /// Whether a subject with this first segment could match.
    pub fn reaches(&self, segment: &str) -> bool {
        self.first_segment().is_none_or(|own| own == segment)
    }

    /// Whether `subject` matches. For many subjects, keep a [`PatternSet`].
    pub fn matches(&self, subject: &Subject) -> bool {
        !PatternSet::new([self]).matching(subject).is_empty()
    }
}

impl From<Subject> for Pattern {
    fn from(subject: Subject) -> Self {
        Self(subject.as_str().into())
    }
}

impl<'de> Deserialize<'de> for Pattern {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::new(&SmolStr::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

impl FromStr for Pattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::new(text)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

/// Matches a subject against many patterns in one pass over its segments, with no backtracking.
#[derive(Clone, Debug)]
pub struct PatternSet {
    nodes: Vec<Node>,
    // Subjects come in runs, so the last answer is kept.
    last: Option<Subject>,
    found: Vec<usize>,
    current: Vec<usize>,
    next: Vec<usize>,
}

/// A node of the patterns' prefix tree.
#[derive(Clone, Debug, Default)]
struct Node {
    children: HashMap<SmolStr, usize>,
    is_wildcard: bool,
    ending_here: Vec<usize>,
}

impl PatternSet {
    /// A set in which each pattern is known by its position.
    pub fn new<'a>(patterns: impl IntoIterator<Item = &'a Pattern>) -> Self {
        let mut nodes = vec![Node::default()];
        for (position, pattern) in patterns.into_iter().enumerate() {
            let mut at = 0;
            for segment in pattern.0.split('.') {
                let unused = nodes.len();
                at = *nodes[at].children.entry(segment.into()).or_insert(unused);
                if at == unused {
                    nodes.push(Node { is_wildcard: segment == "*", ..Node::default() });
                }
            }
            nodes[at].ending_here.push(position);
        }
        Self { nodes, last: None, found: Vec::new(), current: Vec::new(), next: Vec::new() }
    }

    /// The positions of the patterns that match, in ascending order.
    pub fn matching(&mut self, subject: &Subject) -> &[usize] {
        if self.last.as_ref() != Some(subject) {
            self.walk(subject);
            self.last = Some(subject.clone());
        }
        &self.found
    }

    fn walk(&mut self, subject: &Subject) {
        self.current.clear();
        self.current.push(0);
        for segment in subject.split('.') {
            for at in self.current.drain(..) {
                let node = &self.nodes[at];
                self.next.extend(node.children.get(segment));
                self.next.extend(node.children.get("*"));
                self.next.extend(node.is_wildcard.then_some(at));
            }
            self.next.sort_unstable();
            self.next.dedup();
            std::mem::swap(&mut self.current, &mut self.next);
        }
        self.found.clear();
        self.found.extend(self.current.iter().flat_map(|&at| &self.nodes[at].ending_here));
        self.found.sort_unstable();
    }
}
