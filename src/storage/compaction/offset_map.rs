//! The last offset of each key, in a fixed amount of memory.

use floodmark_wire::Offset;
use siphasher::sip128::SipHasher13;

/// A key's hash in two halves, and one more than its offset. All zeros is a free slot.
type Slot = [u64; 3];

/// It holds hashes and not keys. They are secret, so no client can make two keys collide and have one of them removed.
pub(super) struct OffsetMap {
    hasher: SipHasher13,
    slots: Vec<Slot>,
    remaining_capacity: usize,
}

impl OffsetMap {
    pub fn new(most_keys: usize, max_bytes: usize, secret: u128) -> Self {
        let slots = (most_keys.saturating_mul(2)).min(max_bytes / size_of::<Slot>()).max(4);
        Self {
            hasher: SipHasher13::new_with_key(&secret.to_le_bytes()),
            slots: vec![[0; 3]; slots],
            remaining_capacity: slots / 4 * 3,
        }
    }

    /// Returns false, and changes nothing, if the key is new and there is no room.
    pub fn put(&mut self, key: &[u8], offset: Offset) -> bool {
        let (at, [high, low]) = self.find_slot(key);
        let Some(room) = self.remaining_capacity.checked_sub((self.slots[at][2] == 0).into()) else { return false };
        (self.remaining_capacity, self.slots[at]) = (room, [high, low, offset.0 as u64 + 1]);
        true
    }

    pub fn last_offset(&self, key: &[u8]) -> Option<Offset> {
        self.slots[self.find_slot(key).0][2].checked_sub(1).map(|offset| Offset(offset as i64))
    }

    /// The key's slot, or the free one that it would take, and its hash.
    fn find_slot(&self, key: &[u8]) -> (usize, [u64; 2]) {
        let hash: [u64; 2] = self.hasher.hash(key).as_u64().into();
        let mut at = (hash[0] % self.slots.len() as u64) as usize;
        while self.slots[at][2] != 0 && self.slots[at][..2] != hash {
            at = (at + 1) % self.slots.len();
        }
        (at, hash)
    }
}
