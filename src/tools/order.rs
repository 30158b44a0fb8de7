//! The order of checkpoints whose names are numbered. A shell lists `checkpoint-1000` before
//! `checkpoint-500`, and the tools for a run need the oldest first.

use std::cmp::Ordering;
use std::path::PathBuf;

/// What the numbers in a list of names say of its order.
#[derive(Debug, PartialEq)]
pub(super) enum Order {
    /// They agree with it, or say nothing.
    AsGiven,
    /// The names are sorted as text. These are their positions, in the order of their numbers.
    OfAShell(Vec<usize>),
    /// They disagree with it in some other way, which the user may have meant.
    Unsorted,
}

/// The runs of digits and of other characters, in turn.
fn runs(name: &str) -> Vec<&[u8]> {
    name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit()).collect()
}

fn is_number(run: &[u8]) -> bool {
    run[0].is_ascii_digit()
}

/// The first runs in which two names differ, and whether they follow a decimal point.
fn first_difference<'a>(a: &[&'a [u8]], b: &[&'a [u8]]) -> Option<(&'a [u8], &'a [u8], bool)> {
    let at = a.iter().zip(b).position(|(a, b)| a != b)?;
    Some((a[at], b[at], at >= 2 && a[at - 1] == b"."))
}

fn by_value(a: &[u8], b: &[u8]) -> Ordering {
    let significant = |digits: &[u8]| digits.iter().skip_while(|&&digit| digit == b'0').count();
    let [a, b] = [a, b].map(|digits| &digits[digits.len() - significant(digits)..]);
    a.len().cmp(&b.len()).then(a.cmp(b))
}

pub(super) fn of(paths: &[PathBuf]) -> Order {
    let texts = Vec::from_iter(paths.iter().map(|path| path.to_string_lossy()));
    let names = Vec::from_iter(texts.iter().map(|text| runs(text)));
    let (mut is_ascending, mut is_sorted_as_text) = (true, true);
    for (earlier, later) in names.iter().zip(&names[names.len().min(1)..]) {
        let differ_in_numbers_only = earlier.len() == later.len()
            && earlier.iter().zip(later).all(|(a, b)| a == b || is_number(a) && is_number(b));
        let difference = first_difference(earlier, later);
        // A fraction is a metric, such as a loss, and says nothing of age.
        if !differ_in_numbers_only || difference.is_some_and(|(.., is_fraction)| is_fraction) {
            return Order::AsGiven;
        }
        if let Some((a, b, _)) = difference {
            is_ascending &= by_value(a, b).is_le();
            // Whether `100/` comes before `1000/` depends on the shell's locale.
            is_sorted_as_text &= a < b || a.starts_with(b);
        }
    }
    if is_ascending {
        return Order::AsGiven;
    }
    if !is_sorted_as_text {
        return Order::Unsorted;
    }
    let mut positions = Vec::from_iter(0..names.len());
    positions.sort_by(|&a, &b| {
        let numbers = names[a].iter().zip(&names[b]).filter(|(a, _)| is_number(a));
        numbers.map(|(a, b)| by_value(a, b)).find(|order| order.is_ne()).unwrap_or(Ordering::Equal)
    });
    Order::OfAShell(positions)
}

#[cfg(test)]
#[test]
fn only_the_order_of_a_shell_is_changed() {
    let order = |names: &str| of(&Vec::from_iter(names.split(' ').map(PathBuf::from)));
    assert_eq!(order("c-1000 c-1500 c-500"), Order::OfAShell(vec![2, 0, 1]));
    assert_eq!(order("r2/c-1000/m r2/c-100/m r2/c-200/m"), Order::OfAShell(vec![1, 2, 0]));
    assert_eq!(
        order("e=1-s=20.ckpt e=10-s=110.ckpt e=2-s=30.ckpt"),
        Order::OfAShell(vec![0, 2, 1])
    );
    assert_eq!(order("c-3 c-2 c-1"), Order::Unsorted);
    for names in ["c-500 c-1000", "c-007 c-010", "b-10 a-2", "loss=0.25 loss=0.3", "c-1 c-1", "c"] {
        assert_eq!(order(names), Order::AsGiven, "{names}");
    }
}
