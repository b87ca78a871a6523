//! Doing blocking work on several threads at once.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;

/// Calls `work` with each item, on up to `max_threads` threads, and returns the results in the order of `items`.
///
/// After an error no further item is begun, and the error of the earliest item is returned. The calling thread is one
/// of the threads, so with a limit of 1 this is a plain loop.
pub fn try_map_in_parallel<T: Send, R: Send, E: Send>(
    items: Vec<T>,
    max_threads: usize,
    work: impl Fn(T) -> Result<R, E> + Sync,
) -> Result<Vec<R>, E> {
    let thread_count = max_threads.min(items.len());
    let remaining = Mutex::new(items.into_iter().enumerate());
    let results = Mutex::new(Vec::new());
    let has_failed = AtomicBool::new(false);
    let next_item = || if has_failed.load(Relaxed) { None } else { remaining.lock().next() };
    let work_until_done = || {
        while let Some((index, item)) = next_item() {
            let result = work(item);
            has_failed.fetch_or(result.is_err(), Relaxed);
            results.lock().push((index, result));
        }
    };
    std::thread::scope(|scope| {
        for _ in 1..thread_count {
            // If the system has no thread to spare, the others do its share.
            drop(std::thread::Builder::new().spawn_scoped(scope, work_until_done));
        }
        work_until_done();
    });
    let mut results = results.into_inner();
    results.sort_by_key(|&(index, _)| index);
    results.into_iter().map(|(_, result)| result).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn items_are_worked_on_at_once_and_keep_their_order() {
        let all_begun = Barrier::new(4);
        let doubled = try_map_in_parallel(vec![1, 2, 3, 4], 4, |item| {
            all_begun.wait();
            Ok::<_, ()>(2 * item)
        });
        assert_eq!(doubled, Ok(vec![2, 4, 6, 8]));
    }

    #[test]
    fn no_item_is_begun_after_an_error() {
        let begun = Mutex::new(Vec::new());
        let outcome = try_map_in_parallel(vec![1, 2, 3], 1, |item| {
            begun.lock().push(item);
            if item == 2 { Err(item) } else { Ok(()) }
        });
        assert_eq!((outcome, begun.into_inner()), (Err(2), vec![1, 2]));
    }
}
