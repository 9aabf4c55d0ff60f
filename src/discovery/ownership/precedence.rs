//! Says by which rule one object beat another, for `messina routes NAME`. It decides nothing.

use std::time::SystemTime;

use foldhash::HashMap;

use super::{Claim, Mark};
use crate::routing::{Precedence, Rejection, RouteKey};

/// Each side is given by its age and its mark.
pub(in crate::discovery) fn precedence(
    (winner_created, winner_mark): (SystemTime, Mark),
    (loser_created, loser_mark): (SystemTime, Mark),
) -> Precedence {
    let has_yielded = winner_mark == Mark::Marked || loser_created < winner_created;
    if loser_mark == Mark::Unmarked && has_yielded {
        Precedence::Marked
    } else if winner_created == loser_created {
        Precedence::Sorted
    } else {
        Precedence::Older
    }
}

pub(super) fn record(rejections: &mut [Rejection], claims: &[&Claim]) {
    if rejections.iter().all(|rejection| rejection.kind.winner().is_none()) {
        return;
    }
    let ranks: HashMap<_, _> = (claims.iter())
        .map(|it| ((&it.spec.source, contested(&it.spec.key)), (it.created, it.mark)))
        .collect();
    for rejection in rejections {
        let (Some(winner), Some(key)) = (rejection.kind.winner(), rejection.keys.first()) else {
            continue;
        };
        let rank = |source| ranks.get(&(source, contested(key))).copied();
        let both = rank(winner).zip(rank(&rejection.source));
        rejection.precedence = both.map(|(winner, loser)| precedence(winner, loser));
    }
}

/// A name has one owner on all listeners.
fn contested(key: &RouteKey) -> RouteKey {
    key.host().map_or_else(|| key.clone(), |host| RouteKey::Name(host.clone(), None))
}
