//! What a site keeps back, from an honest coordinator and from one that asks whatever it likes.

use fedferry_stats::{Error, ErrorKind, Site};
use serde_json::{Value as Json, json};

use crate::{analysis, assert_fails, open, run, run_with, table};

/// A column `x` with each value so many times.
fn column(values: &[(&str, usize)]) -> String {
    let rows = values
        .iter()
        .map(|(value, rows)| format!("P,{value}\n").repeat(*rows));
    format!("id,x\n{}", rows.collect::<String>())
}

fn ask(site: &mut Site, levels: Json, ask: Json) -> Result<Vec<f64>, Error> {
    let question = serde_json::from_value(json!({"levels": levels, "ask": ask})).unwrap();
    site.answer(&question).map(|answer| answer.sums)
}

#[test]
fn a_rare_level_has_no_name_and_no_count_that_subtraction_gives() {
    let tables = [
        column(&[("a", 30), ("b", 12), ("Smith", 2), ("", 1)]),
        column(&[("a", 10), ("b", 7)]),
    ];
    let result = run("kind = 'describe'; categories = ['x']", &tables).unwrap();
    assert!(!result.to_string().contains("Smith"));
    assert_eq!(
        result["sites"]["site-0"]["x"],
        json!({"n": 44, "missing": 1, "counts": {"a": 30, "b": null}, "held_back": true})
    );
    assert_eq!(
        result["pooled"]["x"]["counts"],
        json!({"a": 40, "b": {"low": 7, "high": 21}})
    );

    // Asking for it by name gives what asking for any other does.
    let mut site = open(
        &analysis("kind = 'describe'; categories = ['x']"),
        "a",
        &tables[0],
        "",
    )
    .unwrap();
    let mut probe = |name| ask(&mut site, json!([["a", name]]), json!("totals")).unwrap();
    assert_eq!(probe("Smith"), probe("Jones"));
}

#[test]
fn a_mean_that_would_show_a_few_rows_is_held_back() {
    let ages: Vec<_> = (40..60).map(|age| age.to_string()).collect();
    let with_outlier: Vec<_> = ages
        .iter()
        .map(|age| (age.as_str(), 1))
        .chain([("9999", 1)])
        .collect();
    let common = column(&with_outlier[..20]);
    for (values, n) in [
        (&[("61", 1), ("70", 1), ("", 30)][..], Json::Null),
        (&[("0", 40), ("1", 3)], json!(43)),
        (&[("0", 20), ("1", 20), ("2", 1)], json!(41)),
        (
            &[("0", 40), ("7", 1), ("8", 1), ("9", 1), ("3", 1)],
            json!(44),
        ),
        (&with_outlier, json!(21)),
    ] {
        let result = run(
            "kind = 'describe'; columns = ['x']",
            &[&column(values), &common],
        )
        .unwrap();
        // Without half of the rows it would be biased.
        let (mean, used) = if n.is_null() {
            (json!(49.5), 20)
        } else {
            (Json::Null, 0)
        };
        let (own, pooled) = (&result["sites"]["site-0"]["x"], &result["pooled"]["x"]);
        assert_eq!(
            json!([own["n"], own["mean"], own["sd"], own["quartiles"]]),
            json!([n, null, null, null])
        );
        assert_eq!(
            json!([pooled["mean"], pooled["used"], pooled["held_back"]]),
            json!([mean, used, true])
        );
    }
    let all = run_with(
        "kind = 'describe'; columns = ['x']",
        &[column(&[("61", 1), ("70", 1)])],
        "min_count = 1",
    );
    assert_eq!(all.unwrap()["pooled"]["x"]["mean"], 65.5);
}

#[test]
fn of_two_columns_that_differ_in_a_few_rows_one_is_held_back() {
    let shown = |keys: &str, odd_rows: usize| {
        let text = table("kg,lb,given,stage,label,sex,born,age", 90, |row| {
            let is_odd = row < odd_rows;
            let kg = 50 + row * 7 % 41;
            let lb = if is_odd {
                String::new()
            } else {
                format!("{:.1}", kg as f64 * 2.2046)
            };
            let stage = if is_odd { 3 } else { row % 3 };
            let label = ["I", "II", "III", "IV"][stage];
            let (given, sex) = (kg + 9 * usize::from(is_odd), row / 45);
            let born = sex + usize::from(is_odd);
            format!(
                "{kg},{lb},{given},{stage},{label},{sex},{born},{}",
                row * 11 % 37
            )
        });
        let result = run(&format!("kind = 'describe'; {keys}"), &[text]).unwrap();
        let columns = result["pooled"].as_object().unwrap().values();
        let is_shown = |it: &&Json| {
            it["mean"].is_number() || it["counts"].as_object().is_some_and(|it| !it.is_empty())
        };
        columns.filter(is_shown).count()
    };
    for keys in [
        "columns = ['kg', 'lb']",
        "columns = ['kg', 'given']",
        "columns = ['stage']; categories = ['label']",
        "categories = ['sex', 'born']",
        "columns = ['sex']; categories = ['born']",
    ] {
        assert_eq!(
            [0, 1, 4, 5].map(|odd_rows| shown(keys, odd_rows)),
            [2, 1, 1, 2],
            "{keys}"
        );
    }
    assert_eq!(
        shown("columns = ['age', 'lb']; categories = ['label']", 1),
        3
    );
}

#[test]
fn one_early_dropout_leaves_the_curve_its_grid() {
    let mut random = fastrand::Rng::with_seed(4);
    let text = table("days,died", 1000, |_| {
        let days = (-900.0 * random.f64().ln()).ceil();
        format!("{},{}", days.min(1825.0), u8::from(days < 1825.0))
    });
    let [whole, with_dropout] = [text.clone(), text + "40,0\n"].map(|text| {
        run(
            "kind = 'kaplan_meier'; time = 'days'; event = 'died'",
            &[text],
        )
        .unwrap()
    });
    assert!(whole["defers_censoring"].is_null() && with_dropout["defers_censoring"] == true);
    let (whole, curve) = (&whole["curves"][0], &with_dropout["curves"][0]);
    for key in ["times", "events", "median"] {
        assert_eq!(curve[key], whole[key]);
    }
    assert_eq!(
        curve["at_risk"][5].as_u64(),
        whole["at_risk"][5].as_u64().map(|it| it + 1)
    );
    assert!(curve["median"].as_f64() > Some(550.0) && curve["median"].as_f64() < Some(750.0));
}

#[test]
fn the_rows_of_a_rare_group_are_in_no_mean() {
    let site = |age_of_the_one: u32| {
        table("age,arm", 41, |row| match row {
            40 => format!("{age_of_the_one},Smith"),
            _ => format!("{},{}", 40 + row, row % 2),
        })
    };
    let [young, old] = [20, 95].map(|age| {
        run(
            "kind = 'describe'; columns = ['age']; by = 'arm'",
            &[site(age)],
        )
        .unwrap()
    });
    assert_eq!(young, old);
    assert_eq!(young["pooled"]["age"]["n"], json!({"low": 40, "high": 44}));
    assert_eq!(young["groups"]["1"]["pooled"]["age"]["mean"], 60.0);
}

#[test]
fn no_grid_has_a_rare_bin_or_an_end() {
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..200 {
        let (rows, spread) = (random.usize(5..80), random.u32(4..300));
        let text = table("x", rows, |_| random.u32(..spread).to_string());
        let mut site = open(
            &analysis("kind = 'describe'; columns = ['x']"),
            "a",
            text,
            "",
        )
        .unwrap();
        let step = [0.01, 0.5, 2.0, 20.0][random.usize(..4)];
        let edges: Vec<_> = (0..200).map(|edge| f64::from(edge - 5) * step).collect();
        let sums = ask(&mut site, json!([]), json!({"grid": {"edges": [edges]}})).unwrap();
        let mut known = vec![0.0, rows as f64];
        known.extend(sums.chunks(3).flat_map(|it| [it[0], it[1]]));
        known.sort_by(f64::total_cmp);
        known.dedup();
        assert!(
            known.windows(2).all(|pair| pair[1] - pair[0] >= 5.0),
            "{known:?}"
        );
        // An edge with no row below it, or none above, would bound the least or the greatest value.
        let is_held_back = sums.iter().all(|sum| *sum == 0.0);
        assert!(is_held_back || sums.chunks(3).all(|it| it[1] > 0.0 && it[0] < rows as f64));
        let shifted = json!({"grid": {"edges": [[0.25]]}});
        assert_fails(ask(&mut site, json!([]), shifted), &["only get coarser"]);
    }
}

#[test]
fn a_model_that_would_show_a_few_rows_is_refused() {
    let text = table("age,ill,rare,flag,copy,few", 30, |row| {
        let age = 40 + row * 7 % 31;
        let level = if row < 4 { "Smith" } else { "a" };
        let copy = age + usize::from(row == 9);
        format!(
            "{age},{},{level},{},{copy},{}",
            row % 2,
            u8::from(row < 4),
            ["", "1", "2"][3_usize.saturating_sub(row + 1)]
        )
    });
    let more: Vec<_> = (0..5).map(|index| format!("n{index}")).collect();
    for (keys, words) in [
        (
            "outcome = 'ill'; categories = ['rare']",
            &["a level of the column \"rare\"", "min_count of 5"][..],
        ),
        (
            "outcome = 'ill'; columns = ['flag']",
            &["\"flag\"", "most common value"],
        ),
        (
            "outcome = 'flag'; columns = ['age']",
            &["\"flag\"", "most common value"],
        ),
        (
            "outcome = 'ill'; columns = ['age', 'copy']",
            &["one row stands so far apart"],
        ),
        (
            "outcome = 'ill'; columns = ['few']",
            &["\"few\" is missing most often"],
        ),
    ] {
        let outcome = run(
            &format!("kind = 'glm'; family = 'binomial'; {keys}"),
            &[&text],
        );
        assert!(!format!("{outcome:?}").contains("Smith"));
        assert_fails(outcome, words);
    }
    let mut random = fastrand::Rng::with_seed(1);
    let numbers = |_| {
        (0..6)
            .map(|_| random.f64().to_string())
            .collect::<Vec<_>>()
            .join(",")
    };
    let small = table(&format!("y,{}", more.join(",")), 17, numbers);
    let keys = format!("kind = 'glm'; family = 'gaussian'; outcome = 'y'; columns = {more:?}");
    assert_fails(run(&keys, &[small]), &["6 terms", "a third"]);
    let wide = table("x", 500, |row| (row % 41).to_string());
    assert_fails(
        run("kind = 'describe'; categories = ['x']", &[wide]),
        &["\"x\"", "40 levels"],
    );
}

#[test]
fn a_step_that_weighs_few_rows_is_refused_and_steps_are_counted() {
    let text = table("age,ill,time", 60, |row| {
        format!("{},{},{}", 30 + row, row % 2, 1 + row * 7 % 13)
    });
    let step = |coefficients: &[f64]| json!({"step": {"centres": [0], "coefficients": coefficients, "site_effects": {}}});
    for (keys, steps) in [
        (
            "kind = 'glm'; family = 'poisson'; outcome = 'ill'",
            [&[-89.0, 1.0][..], &[-400.0, 0.0], &[0.0, 50.0]],
        ),
        (
            "kind = 'glm'; family = 'binomial'; outcome = 'ill'",
            [&[-610.0, 10.0], &[-4000.0, 40.0], &[800.0, 0.0]],
        ),
        (
            "kind = 'cox'; time = 'time'; event = 'ill'",
            [&[2.0], &[-2.0], &[1e3]],
        ),
    ] {
        let mut site = open(
            &analysis(&format!("{keys}; columns = ['age']")),
            "a",
            &text,
            "",
        )
        .unwrap();
        for coefficients in steps {
            let refusal = ask(&mut site, json!([]), step(coefficients)).unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::Step, "{keys}: {coefficients:?}");
        }
        let small = |index: u32| vec![f64::from(index) * 1e-5; steps[0].len()];
        let answered =
            (0..200).take_while(|index| ask(&mut site, json!([]), step(&small(*index))).is_ok());
        assert_eq!(answered.count(), 97);
    }
}

#[test]
fn curves_get_coarser_until_no_count_is_rare() {
    const KEYS: &str =
        "kind = 'kaplan_meier'; time = 'days'; event = 'died'; by = 'arm'; interval = 1";
    let mut random = fastrand::Rng::with_seed(2);
    for _ in 0..30 {
        let rows = random.usize(100..900);
        let row = |_| {
            format!(
                "{:.1},{},{}",
                -100.0 * random.f64().ln(),
                random.u8(..2),
                random.u8(..2)
            )
        };
        let text = table("days,died,arm", rows, row);
        let result = run(KEYS, &[&text]).unwrap();
        assert!(result["interval"].as_f64() > Some(1.0));
        for curve in result["curves"].as_array().unwrap() {
            let numbers = |key| serde_json::from_value::<Vec<u64>>(curve[key].clone()).unwrap();
            let (mut at_risk, events) = (numbers("at_risk"), numbers("events"));
            at_risk.push(curve["beyond"].as_u64().unwrap());
            let censored = at_risk
                .windows(2)
                .zip(&events)
                .map(|(pair, events)| pair[0] - pair[1] - events);
            let mut counts = censored.chain(events.clone()).chain(at_risk.clone());
            assert!(counts.all(|count| count == 0 || count >= 5), "{curve}");
        }

        let mut site = open(&analysis(KEYS), "a", &text, "").unwrap();
        let mut ask = |question| ask(&mut site, json!([[0, 1]]), question);
        assert!(!ask(json!({"width": {"width": 1}})).unwrap().contains(&0.0));
        assert_fails(ask(json!({"width": {"width": 0.5}})), &["only get coarser"]);
        assert_fails(
            ask(json!({"curves": {"width": 1, "intervals": 900, "defers_censoring": false}})),
            &["not accepted"],
        );
    }
    let few_events = table("days,died,arm", 40, |row| {
        format!("{row},{},{}", u8::from(row < 14), row / 12)
    });
    assert_fails(
        run(KEYS, &[few_events.replace(",3\n", ",2\n")]),
        &["site-0", "\"died\"", "however coarse"],
    );
}
