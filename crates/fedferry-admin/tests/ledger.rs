//! The privacy ledger.

use std::fs;
use std::path::Path;

use fedferry_admin::{Budget, Charge, Charged, Ledger};

/// Noise, rate, steps and δ. Then ε by the RDP accountants of Opacus 1.6.0 and dp-accounting 0.7.0, at Opacus's orders.
const KNOWN: [(f64, f64, u64, f64, f64, f64); 9] = [
    (1.5, 0.04, 2250, 1e-5, 7.32911117, 7.32933470),
    (1.1, 256.0 / 60000.0, 14062, 1e-5, 2.59655587, 2.59655587),
    (0.6, 0.001, 100000, 1e-6, 7.75484286, 7.75642831),
    (4.0, 0.01, 10000, 1e-5, 1.03549007, 1.03549007),
    (10.0, 1.0, 50, 1e-5, 3.18899156, 3.18899156),
    (0.8, 0.5, 3, 1e-3, 6.44025167, 6.44122340),
    (20.0, 0.0001, 1, 1e-9, 0.25142113, 0.25142113),
    (0.3, 0.2, 1, 1e-5, 17.57516800, 17.57516800),
    (2.0, 0.999, 10, 1e-5, 8.07247079, 8.07247079),
];

fn steps(count: u64) -> Charge {
    Charge::new(1.5, 0.04, count).unwrap()
}

fn spent(ledger: &Ledger) -> f64 {
    ledger.spent(Budget::UNLIMITED).unwrap()
}

#[test]
fn it_counts_as_opacus_and_dp_accounting_do() {
    for (noise, rate, steps, delta, opacus, dp_accounting) in KNOWN {
        let folder = tempfile::tempdir().unwrap();
        let ledger = Ledger::new(folder.path().join("new/folders/ledger"));
        let budget = Budget::new(100.0, delta).unwrap();
        assert_eq!(ledger.spent(budget), Ok(0.0));
        let charge = Charge::new(noise, rate, steps).unwrap();
        ledger.charge(charge, budget).unwrap();
        let spent = ledger.spent(budget).unwrap();
        assert!((opacus - 1e-8..opacus + 2e-6).contains(&spent), "{spent}");
        // It bounds the fractional orders, which are exact here.
        assert!((spent / dp_accounting - 1.0).abs() < 3e-4, "{spent}");
    }
}

#[test]
fn charges_side_by_side_add_up_and_never_pass_the_budget() {
    let folder = tempfile::tempdir().unwrap();
    let open = || Ledger::new(folder.path().join("ledger"));
    let budget = Budget::new(7.33, 1e-5).unwrap();
    let is_booked = |_: &u32| {
        matches!(
            open().charge(steps(250), budget),
            Ok(Charged::Booked { .. })
        )
    };
    let booked = std::thread::scope(|scope| {
        let threads = [(); 4].map(|()| scope.spawn(|| (0..4).filter(is_booked).count()));
        threads.map(|thread| thread.join().unwrap())
    });
    assert_eq!(booked.iter().sum::<usize>(), 9);
    assert_eq!(spent(&open()), 7.329112);
}

#[test]
fn a_damaged_or_lost_ledger_is_never_taken_for_a_new_one() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("ledger");
    let ledger = Ledger::new(&file);
    ledger.charge(steps(10), Budget::UNLIMITED).unwrap();
    let whole = fs::read(&file).unwrap();
    let is_refused = || {
        ledger.spent(Budget::UNLIMITED).is_err()
            && ledger.charge(steps(1), Budget::UNLIMITED).is_err()
            && ledger.keep_first_weight(1.0).is_err()
    };
    for place in (0..whole.len()).step_by(331) {
        let mut flipped = whole.clone();
        flipped[place] ^= 1;
        for damaged in [&flipped, &whole[..place]] {
            fs::write(&file, damaged).unwrap();
            assert!(is_refused(), "{place}");
        }
    }
    fs::remove_file(&file).unwrap();
    assert!(is_refused());
    fs::write(&file, whole).unwrap();
    assert!(spent(&ledger) > 0.0);
}

#[test]
fn numbers_that_would_count_nothing_are_refused() {
    for (noise, rate, steps) in [
        (0.0, 0.1, 1),
        (f64::NAN, 0.1, 1),
        (f64::INFINITY, 0.1, 1),
        (1.0, 0.0, 1),
        (1.0, 32.0, 1),
        (1.0, f64::NAN, 1),
        (1.0, 0.1, 0),
    ] {
        assert!(Charge::new(noise, rate, steps).is_err());
    }
    for (epsilon, delta) in [
        (f64::NAN, 1e-5),
        (f64::INFINITY, 1e-5),
        (1.0, 0.0),
        (1.0, 1.0),
    ] {
        assert!(Budget::new(epsilon, delta).is_err());
    }
}

#[test]
fn a_ledger_of_format_1_is_read() {
    let ledger = Ledger::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/golden/v1.ledger"));
    assert_eq!(spent(&ledger), 7.329112);
    assert_eq!(ledger.first_weight(), Ok(Some(300.0)));
}
