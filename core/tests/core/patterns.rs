//! Matching subjects against patterns.

use fastrand::Rng;
use postroad_core::{Pattern, PatternSet, Subject};

fn naive(pattern: &[&str], subject: &[&str]) -> bool {
    match pattern {
        [] => subject.is_empty(),
        ["*", rest @ ..] => (1..=subject.len()).any(|taken| naive(rest, &subject[taken..])),
        [first, rest @ ..] => subject.first() == Some(first) && naive(rest, &subject[1..]),
    }
}

fn segments(rng: &mut Rng, from: &[&'static str]) -> Vec<&'static str> {
    (0..rng.usize(1..7)).map(|_| from[rng.usize(..from.len())]).collect()
}

#[test]
fn a_set_agrees_with_a_naive_matcher() {
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let plain: Vec<_> = (0..12).map(|_| segments(rng, &["a", "ab", "é", "*", "*"])).collect();
        let patterns: Vec<Pattern> = plain.iter().map(|p| p.join(".").parse().unwrap()).collect();
        let mut set = PatternSet::new(&patterns);
        for _ in 0..20 {
            let parts = segments(rng, &["a", "ab", "é"]);
            let subject: Subject = parts.join(".").parse().unwrap();
            let expected: Vec<_> = (0..12).filter(|&n| naive(&plain[n], &parts)).collect();
            assert_eq!(set.matching(&subject), expected, "seed {seed}: {subject}");
            assert_eq!(patterns[0].matches(&subject), expected.contains(&0), "seed {seed}");
            assert!(expected.iter().all(|&n| patterns[n].reaches(subject.first_segment())));
        }
    }
}

/// A backtracking matcher would try about 10^29 splits, and never end.
#[test]
fn the_worst_pattern_is_answered() {
    let pattern: Pattern = ("*.".repeat(50) + "b").parse().unwrap();
    assert!(!pattern.matches(&("a.".repeat(99) + "a").parse().unwrap()));
    assert!(pattern.matches(&("a.".repeat(99) + "b").parse().unwrap()));
}

#[test]
fn a_wildcard_is_a_whole_segment() {
    for text in ["a*", "a.*b", "**", "a..*", "*.", ""] {
        assert_eq!(Pattern::new(text).unwrap_err().code(), "INVALID_SUBJECT", "{text:?}");
    }
}
