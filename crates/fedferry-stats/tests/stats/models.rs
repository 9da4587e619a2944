//! Models that have no estimates, and the terms of those that do.

use crate::{assert_fails, run, table};

/// `y` is 0 or 1 at random, and `more` gives the column `z` from the row's `x`, `y` and level `g`.
fn site(seed: u64, more: impl Fn(f64, u8, usize) -> f64) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    table("x,y,g,z,t", 150, |row| {
        let (x, y) = (f64::from(random.u8(..100)) / 10.0, random.u8(..2));
        format!(
            "{x},{y},{},{},{}",
            row % 3 + 8,
            more(x, y, row % 3),
            random.u8(1..30)
        )
    })
}

const LOGISTIC: &str = "kind = 'glm'; family = 'binomial'; outcome = 'y'";
const COX: &str = "kind = 'cox'; time = 't'; event = 'y'";

#[test]
fn a_model_without_estimates_is_an_error_that_names_the_column() {
    type More = fn(f64, u8, usize) -> f64;
    let cases: [(More, &str, &[&str]); 8] = [
        (
            |x, _, _| 2.0 * x + 0.1,
            LOGISTIC,
            &["\"x\", \"z\" are collinear"],
        ),
        (
            |x, _, _| 2.0 * x + 0.1,
            COX,
            &["\"x\", \"z\" are collinear"],
        ),
        (|_, _, _| 0.1, LOGISTIC, &["\"z\" is constant"]),
        (|_, _, _| 0.1, COX, &["\"z\" is constant"]),
        (
            |x, y, _| x.sin() + 5.0 * f64::from(y),
            LOGISTIC,
            &["coefficient of \"z\" keeps", "separation"],
        ),
        (
            |_, y, g| f64::from(y == 1 && g == 0),
            LOGISTIC,
            &["coefficient of \"z\" keeps", "separation"],
        ),
        (
            |_, y, g| f64::from(y == 0 && g == 0),
            COX,
            &["coefficient of \"z\" keeps"],
        ),
        (
            |x, y, _| x + f64::from(y),
            "kind = 'glm'; family = 'gaussian'; outcome = 'y'",
            &["\"y\"", "exactly"],
        ),
    ];
    for (more, kind, words) in cases {
        let tables = [site(1, more), site(2, more)];
        assert_fails(
            run(&format!("{kind}; columns = ['x', 'z']"), &tables),
            words,
        );
    }
    let tables = [site(1, |_, _, _| 0.0), site(2, |_, _, _| 1.0)];
    for (keys, words) in [
        (
            format!("{LOGISTIC}; columns = ['z']; site_effects = true"),
            &["\"z\", \"site\" are collinear"][..],
        ),
        (format!("{COX}; columns = ['z']"), &["\"z\" is constant"]),
        (LOGISTIC.replace("'y'", "'g'"), &["\"g\" must be 0 or 1"]),
        (
            COX.replace("'y'", "'g'") + "; columns = ['x']",
            &["\"g\" must be 1 for an event"],
        ),
        (
            LOGISTIC
                .replace("'y'", "'x'")
                .replace("binomial", "poisson"),
            &["\"x\" must be a whole number"],
        ),
        (
            format!("{LOGISTIC}; categories = ['g']; reference = {{g = 7}}"),
            &["no level", "\"8\", \"9\", \"10\""],
        ),
    ] {
        assert_fails(run(&keys, &tables), words);
    }
    assert_fails(
        run(&LOGISTIC.replace("'y'", "'z'"), &tables[..1]),
        &["\"z\" is the same in every row"],
    );
}

#[test]
fn levels_sort_by_value_and_a_site_may_lack_one() {
    let whole = site(1, |_, _, _| 0.0);
    let lacking = site(2, |_, _, _| 0.0).replace(",8,0,", ",9,0,");
    let names = |more: &str| {
        let result = run(
            &format!("{LOGISTIC}; categories = ['g']; {more}"),
            &[&whole, &lacking],
        )
        .unwrap();
        let terms = result["coefficients"].as_array().unwrap().iter();
        terms
            .map(|it| it["name"].as_str().unwrap())
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(names(""), "intercept g=9 g=10");
    assert_eq!(names("reference = {g = '10.0'}"), "intercept g=8 g=9");
    assert_eq!(
        names("site_effects = true; reference = {site = 'site-1'}"),
        "intercept g=9 g=10 site=site-0"
    );
}

#[test]
fn a_key_that_does_not_belong_is_named() {
    for (keys, words) in [
        ("kind = 'describe'", "needs columns"),
        (
            "kind = 'describe'; columns = ['x']; outcome = 'y'",
            "no use for outcome",
        ),
        ("kind = 'describe'; columns = ['x']; by = 'X'", "used twice"),
        ("kind = 'glm'; outcome = 'y'", "needs family"),
        (
            "kind = 'cox'; time = 't'; event = 'y'; columns = ['x']; reference = {x = 1}",
            "not under categories",
        ),
        (
            "kind = 'kaplan_meier'; time = 't'; event = 'y'; interval = 0",
            "interval must be",
        ),
    ] {
        assert_fails(crate::analysis(keys).check(), &[words]);
    }
}
