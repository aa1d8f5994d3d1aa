//! Caches that are limited in bytes.

use std::hash::Hash;

use quick_cache::{
    DefaultHashBuilder, OptionsBuilder, Weighter,
    sync::{Cache, DefaultLifecycle},
};

/// A cached value, and the memory that it takes.
#[derive(Clone)]
pub struct Weighted<T> {
    pub value: T,
    pub bytes: usize,
}

#[derive(Clone)]
pub struct ByBytes;

impl<K, T> Weighter<K, Weighted<T>> for ByBytes {
    fn weight(&self, _: &K, cached: &Weighted<T>) -> u64 {
        // A weight of zero would never be evicted.
        (size_of::<(K, T)>() + cached.bytes).max(1) as u64
    }
}

pub type ByteCache<K, T> = Cache<K, Weighted<T>, ByBytes>;

/// A cache of up to `limit` bytes. It has one shard, so that one value can take nearly all of that.
#[expect(clippy::expect_used, reason = "the builder fails only without a capacity")]
pub fn with_byte_limit<K: Eq + Hash, T: Clone>(expected_entries: usize, limit: u64) -> ByteCache<K, T> {
    let options =
        OptionsBuilder::new().shards(1).estimated_items_capacity(expected_entries).weight_capacity(limit).build();
    let options = options.expect("both capacities are set");
    Cache::with_options(options, ByBytes, DefaultHashBuilder::default(), DefaultLifecycle::default())
}
