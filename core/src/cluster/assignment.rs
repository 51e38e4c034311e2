//! Which shard a key is in, and which replica should read each shard.

use std::cmp::Reverse;

use crate::transport::stable_hash;

/// How many shards a topic has. It is part of the stored format, since a key must keep its shard.
pub(super) const SHARDS: u8 = 16;

pub(super) fn shard_of(key: &[u8]) -> u8 {
    let hash = stable_hash(key);
    // The low bits of this hash depend only on the low bits of each byte.
    ((hash ^ (hash >> 32)) % u64::from(SHARDS)) as u8
}

/// The one of `replicas` that should read `shard`. Every replica works this out alike.
///
/// Each shard ranks the replicas by a hash, and goes to the first that does not yet have its share.
/// So shares differ by at most one, and a replica that comes or goes moves few shards.
///
/// The topic plays no part. So a key's events that were set aside go to the replica that has its other
/// events, whose engine runs them one at a time.
pub(crate) fn owner_of<'a>(shard: u8, replicas: &[&'a str]) -> Option<&'a str> {
    let share = usize::from(SHARDS).checked_div(replicas.len())?;
    let mut spare_shards = usize::from(SHARDS) % replicas.len();
    let mut loads = vec![0; replicas.len()];
    let mut owner = None;
    for shard in 0..=shard {
        let most = if spare_shards > 0 { share + 1 } else { share };
        let rank = |&nth: &usize| {
            let replica = replicas[nth];
            (stable_hash(format!("{shard} {replica}").as_bytes()), Reverse(replica))
        };
        let chosen = (0..replicas.len()).filter(|&nth| loads[nth] < most).max_by_key(rank)?;
        loads[chosen] += 1;
        if loads[chosen] > share {
            spare_shards -= 1;
        }
        owner = Some(replicas[chosen]);
    }
    owner
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owners(replicas: &[String]) -> Vec<String> {
        let replicas = Vec::from_iter(replicas.iter().map(String::as_str));
        (0..SHARDS).map(|shard| owner_of(shard, &replicas).unwrap().into()).collect()
    }

    #[test]
    fn shares_differ_by_one_at_most_in_whatever_order_the_replicas_are_listed() {
        let mut random = fastrand::Rng::with_seed(7);
        for count in 1..=20 {
            let mut replicas = Vec::from_iter((0..count).map(|_| format!("{:x}", random.u64(..))));
            let assigned = owners(&replicas);
            let load = |replica: &String| assigned.iter().filter(|&own| own == replica).count();
            let loads = Vec::from_iter(replicas.iter().map(load));
            assert!(loads.iter().max().unwrap() - loads.iter().min().unwrap() <= 1, "{loads:?}");
            random.shuffle(&mut replicas);
            assert_eq!(owners(&replicas), assigned);
        }
    }

    #[test]
    fn keys_keep_their_stored_shards_and_numbers_spread_evenly() {
        assert_eq!([&b""[..], b"7", b"order-1041"].map(shard_of), [1, 10, 10]);
        let mut counts = [0; SHARDS as usize];
        for number in 0..16_000 {
            counts[usize::from(shard_of(number.to_string().as_bytes()))] += 1;
        }
        assert!(counts.iter().all(|count| (800..1200).contains(count)), "{counts:?}");
    }
}
