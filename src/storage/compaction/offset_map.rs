//! Compaction's map from each key to its last offset, in a fixed amount of memory.

use floodmark_wire::Offset;
use siphasher::sip128::SipHasher13;

/// The two halves of a key's hash, and its last offset plus one. A free slot is all zeros.
type Slot = [u64; 3];

/// A hash table with linear probing, which stores 128-bit hashes in place of keys. The hash is seeded with a secret, so
/// no client can make two keys collide and have the records of one removed.
pub(super) struct OffsetMap {
    hasher: SipHasher13,
    slots: Vec<Slot>,
    /// How many more keys fit. A quarter of the slots stays free, to keep the probes short.
    remaining_capacity: usize,
}

impl OffsetMap {
    /// The size of a map that is sure to take `key_count` keys.
    pub fn bytes_for(key_count: usize) -> usize {
        key_count.saturating_mul(2 * size_of::<Slot>())
    }

    pub fn new(bytes: usize, secret: u128) -> Self {
        let slots = (bytes / size_of::<Slot>()).max(4);
        Self {
            hasher: SipHasher13::new_with_key(&secret.to_le_bytes()),
            slots: vec![[0; 3]; slots],
            remaining_capacity: slots / 4 * 3,
        }
    }

    /// Returns false, and changes nothing, if the key is new and there is no capacity left.
    pub fn put(&mut self, key: &[u8], offset: Offset) -> bool {
        let (index, [high, low]) = self.find_slot(key);
        let is_new_key = self.slots[index][2] == 0;
        if is_new_key {
            if self.remaining_capacity == 0 {
                return false;
            }
            self.remaining_capacity -= 1;
        }
        self.slots[index] = [high, low, offset.0 as u64 + 1];
        true
    }

    pub fn last_offset(&self, key: &[u8]) -> Option<Offset> {
        let (index, _hash) = self.find_slot(key);
        let [_, _, offset_plus_one] = self.slots[index];
        offset_plus_one.checked_sub(1).map(|offset| Offset(offset as i64))
    }

    /// Returns the index of the key's slot, or of the free slot that it would take, and the key's hash.
    fn find_slot(&self, key: &[u8]) -> (usize, [u64; 2]) {
        let hash: [u64; 2] = self.hasher.hash(key).as_u64().into();
        let mut index = (hash[0] % self.slots.len() as u64) as usize;
        while self.slots[index][2] != 0 && self.slots[index][..2] != hash {
            index = (index + 1) % self.slots.len();
        }
        (index, hash)
    }
}
