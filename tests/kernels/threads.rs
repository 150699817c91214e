//! The thread count changes no bits, on calls that threads really share.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Barrier};

use custom_sdpa::{ParallelFor, Precision};

use crate::harness::{Case, Inputs, PLAIN, TUNINGS, TYPES, context, contexts};

/// Windows counts a thread's time in ticks longer than these calls, so there it is the wall's.
#[cfg(windows)]
fn thread_nanoseconds() -> i64 {
    std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos() as i64
}

#[cfg(unix)]
fn thread_nanoseconds() -> i64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: writes `time` alone.
    assert_eq!(unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) }, 0);
    time.tv_sec * 1_000_000_000 + time.tv_nsec
}

/// A pool with a thread for each worker. It sets `shared` when two of them have each spent a tenth
/// of a job's processor time, and more than an idle worker could.
fn observed_pool(shared: Arc<AtomicBool>) -> ParallelFor {
    Box::new(move |count, work| {
        let start = &Barrier::new(count);
        let times: Vec<i64> = std::thread::scope(|scope| {
            let timed = move |worker| {
                start.wait();
                let before = thread_nanoseconds();
                work(worker);
                thread_nanoseconds() - before
            };
            let threads: Vec<_> = (0..count).map(|i| scope.spawn(move || timed(i))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        });
        let least = (times.iter().sum::<i64>() / 10).max(30_000);
        shared.fetch_or(times.iter().filter(|&&time| time > least).count() >= 2, Relaxed);
    })
}

#[test]
fn thread_counts_give_the_same_bits() {
    let decode = Case { kv_heads: 4, group: 4, keys: 4000, ..PLAIN };
    let prefill = Case { kv_heads: 2, tokens: 60, keys: 400, ..decode };
    let cases = [
        decode,
        Case { types: TYPES[3], tokens: 3, sinks: true, ..decode },
        Case { keep: Some(3000), tokens: 2, ..decode },
        prefill,
        Case { kv_heads: 1, tokens: 16, keys: 2100, ..prefill },
        Case { types: TYPES[2], masked: true, window: Some(300), ..prefill },
        Case { keep: Some(300), ..prefill },
        Case { keep: Some(200), window: Some(300), ..prefill },
        Case { precision: Precision::Int8, ..prefill },
    ];
    for (seed, case) in cases.into_iter().enumerate() {
        let (inputs, tuning) = (Inputs::random(case, seed as u64), TUNINGS[seed % TUNINGS.len()]);
        for mut serial in contexts(1, tuning) {
            let (path, expected) = (serial.isa().unwrap(), inputs.run(&mut serial).bits());
            let (own, shared) =
                (&mut context(path, tuning, 2, None), Arc::new(AtomicBool::new(false)));
            assert!(inputs.run(own).bits() == expected, "{path}: our pool changed {case:?}");
            let lent = &mut context(path, tuning, 5, Some(observed_pool(shared.clone())));
            // One thread may finish everything before the system schedules another.
            let was_shared = (0..5000).any(|_| {
                assert!(inputs.run(lent).bits() == expected, "{path}: 5 threads changed {case:?}");
                shared.load(Relaxed)
            });
            assert!(was_shared, "{path}: one thread did all of {case:?}");
        }
    }
}
