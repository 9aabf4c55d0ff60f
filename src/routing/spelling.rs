//! Finds what a misspelt word or name was meant to be.

/// Beyond this many slips, even a long name is another name.
const MAX_EDITS: usize = 6;

/// No name is longer, and comparing takes quadratic time.
const MAX_LENGTH: usize = 256;

/// The known word that is nearest to this one, if any is near.
pub(crate) fn nearest<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let near = known.into_iter().filter_map(|known| Some((slips(word, known)?, known)));
    near.min().map(|(_, known)| known)
}

/// How many letters were added, dropped, changed or swapped, whatever their case. `None` if that
/// is too many for a slip.
pub(crate) fn slips(word: &str, known: &str) -> Option<usize> {
    let allowed = (known.len() / 4).clamp(1, MAX_EDITS);
    if word.len().max(known.len()) > MAX_LENGTH || unshared_bytes(word, known) > 2 * allowed {
        return None;
    }
    let edits = strsim::osa_distance(&word.to_lowercase(), &known.to_lowercase());
    (edits <= allowed && edits < known.len()).then_some(edits)
}

/// An edit makes up to two of these, so they rule out most of a large table cheaply.
fn unshared_bytes(a: &str, b: &str) -> usize {
    let mut surplus = [0i16; 256];
    a.bytes().for_each(|byte| surplus[usize::from(byte.to_ascii_lowercase())] += 1);
    b.bytes().for_each(|byte| surplus[usize::from(byte.to_ascii_lowercase())] -= 1);
    surplus.iter().map(|count| usize::from(count.unsigned_abs())).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slip_is_near_and_another_word_is_not() {
        let known = ["shop", "blog", "a", "messina"];
        for (word, meant) in [("shpo", "shop"), ("Shop", "shop"), ("mesina", "messina")] {
            assert_eq!(nearest(word, known), Some(meant));
        }
        for word in ["b", "", "stock", "nginx", &"shop".repeat(20_000)] {
            assert_eq!(nearest(word, known), None);
        }
    }
}
