//! Files as hospitals export them.

use fedferry_stats::{Dataset, Scratch, Site};

use crate::{analysis, assert_fails, run, run_with, table};

const DESCRIBE: &str = "kind = 'describe'; columns = ['age', 'blood_sugar']; categories = ['sex']";

fn clean() -> String {
    table("id,age,blood_sugar,sex", 40, |row| {
        let sugar = format!("{}.{}5", 4 + row % 5, row % 7);
        let sugar = if row % 10 == 3 { "" } else { &sugar };
        format!("P{row},{},{sugar},{}", 40 + row % 23, row % 2)
    })
}

fn each_row(change: impl Fn(&str) -> String) -> String {
    let rows: Vec<_> = clean().lines().skip(1).map(change).collect();
    format!("id,age,blood_sugar,sex\n{}\n", rows.join("\n"))
}

#[test]
fn each_variant_gives_the_clean_file_s_result() {
    let clean = clean();
    let (header, rows) = clean.split_once('\n').unwrap();
    let german = clean.replace(',', ";").replace('.', ",");
    let quoted = |line: &str| format!("\"{}\"\n", line.replace(',', "\",\""));
    let texts = [
        german.clone(),
        german.replace(';', "\t"),
        clean.replace(',', "\t"),
        clean.replace(',', "|"),
        clean.replace(',', ", "),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.replace('\n', ",\n"),
        clean.replace('\n', "\n\n,,,\n  \n"),
        clean.trim_end().into(),
        clean.replace(",,", ",NA,"),
        clean.replace(",,", ", ? ,"),
        clean.replace("age,blood_sugar,sex", " AGE ,Blood Sugar,Sex\u{a0}"),
        clean.replacen("id", "", 1),
        clean.lines().map(quoted).collect(),
        clean
            .lines()
            .map(quoted)
            .collect::<String>()
            .replace('.', ","),
        clean.replace("P7,", "\"seen twice,\nsaid \"\"well\"\"\","),
        each_row(|row| format!("{row}.0")),
        format!("\u{feff}{clean}"),
        format!("Heart study, 2024\n\n{clean}"),
        format!("Heart study,,,\nExported,2024,,\n{clean}"),
        format!("sep=;\n{german}"),
        clean.replace("P20,", &format!("\u{feff}{header}\nP20,")),
    ];
    let expected = run(DESCRIBE, &[&clean]).unwrap();
    assert_eq!(expected["pooled"]["blood_sugar"]["n"], 36);
    for text in texts {
        assert_eq!(run(DESCRIBE, &[&text]), Ok(expected.clone()), "{text}");
    }
    let utf_16 = format!("\u{feff}{}", clean.replace(',', "\t"));
    let utf_16: Vec<_> = utf_16.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(run(DESCRIBE, &[utf_16]), Ok(expected.clone()));

    let names = "columns = ['id', 'age', 'blood_sugar', 'sex']";
    for (text, entry) in [
        (rows.into(), names),
        (clean.clone(), names),
        (
            format!("1,2,3,4\n{rows}"),
            &format!("{names}\nheader_line = 1"),
        ),
        (
            clean.replace(",,", ",-99.0,"),
            "missing = {'Blood sugar' = [-99]}",
        ),
        (
            clean.replace(",,", ",Not done,"),
            "missing = {blood_sugar = ['not done']}",
        ),
        (
            clean.replace(",1\n", ",m\n").replace(",0\n", ",f\n"),
            "recode = {sex = {m = 1, f = 0}}",
        ),
        (clean.replace(',', ":"), "delimiter = ':'"),
    ] {
        assert_eq!(
            run_with(DESCRIBE, &[&text], entry),
            Ok(expected.clone()),
            "{entry}"
        );
    }
}

#[test]
fn what_is_ambiguous_or_damaged_is_named_by_line_and_column_and_never_quoted() {
    let clean = clean();
    let with = |row: &str| clean.replace("P5,45,4.55,1", row);
    let thousands = table("id;age;blood_sugar;sex", 9, |row| {
        format!("P;4{row};{},234;1", row + 1)
    });
    for (text, words) in [
        (
            with("P5,Smith,4.55,1"),
            &["line 7", "\"age\"", "no number"][..],
        ),
        (
            with("P5,Smith,4.55,1").replace('\n', "\r\n\r\n"),
            &["line 13", "\"age\""],
        ),
        (with("P5,inf,4.55,1"), &["line 7", "no number"]),
        (
            with("P5,45,\"4,55\",1"),
            &["line 7", "\"blood_sugar\"", "one decimal mark"],
        ),
        (with("P5,45,4,55,1"), &["line 7, column 5", "5 cells"]),
        (with("Smith,45"), &["line 7, column 3", "2 cells"]),
        (with("P5,45,4.55,\"Smith"), &["line 7, column 4", "quote"]),
        (
            clean
                .replace(",1\n", ",smith\n")
                .replacen("smith", "Smith", 1),
            &["line 5", "letter case"],
        ),
        (
            format!("{clean}Total,2000,200,20\n"),
            &["line 42", "sum up"],
        ),
        (
            format!("{clean}Mean,50,6,0\nSD,7,1,0\n"),
            &["line 42", "sum up"],
        ),
        (
            clean
                .replace("P5,45,", "P5,\"45,")
                .replace("P6,46,", "P6,46\","),
            &["line 7", "a quote begins there"],
        ),
        (with("P5,45,4.55,01"), &["line 7", "written otherwise"]),
        (
            with("P5,45,4.55,\"1,000\""),
            &["line 7", "written otherwise"],
        ),
        (
            clean.replace("id,age,blood_sugar,sex", "Smith,61,5.5,1"),
            &["line 1", "columns = "],
        ),
        (
            clean.replace("id,", "age,"),
            &["\"age\" twice", "columns 1 and 2"],
        ),
        (
            clean.replace("age", "years"),
            &["line 1", "no column \"age\""],
        ),
        (
            thousands.clone(),
            &["line 2", "\"blood_sugar\"", "decimal = \",\""],
        ),
        ("PK\u{3}\u{4}\0\0Smith".into(), &["not text"]),
        (String::new(), &["no rows"]),
    ] {
        let outcome = run(DESCRIBE, &[text]);
        assert!(
            !format!("{outcome:?}").to_lowercase().contains("smith"),
            "{outcome:?}"
        );
        assert_fails(outcome, words);
    }
    let settled = run_with(DESCRIBE, &[thousands], "decimal = ','").unwrap();
    assert_eq!(settled["pooled"]["blood_sugar"]["mean"], 5.234);
    assert_fails(
        run_with(DESCRIBE, &[&clean], "missing = {chol = [0]}"),
        &["missing", "\"chol\""],
    );

    let latin: Vec<_> = clean
        .replace(",1\n", ",é\n")
        .chars()
        .map(|it| it as u8)
        .collect();
    assert_fails(run(DESCRIBE, &[&latin]), &["line 3", "\"sex\"", "encoding"]);
    let settled = run_with(DESCRIBE, &[&latin], "encoding = 'windows-1252'").unwrap();
    assert_eq!(settled["pooled"]["sex"]["counts"]["é"], 20);
}

#[test]
fn a_row_of_values_never_passes_for_the_names_of_columns() {
    let folder = tempfile::tempdir().unwrap();
    let dataset = Dataset::at(folder.path().join("table.csv"));
    for row in [
        "Smith,61,m",
        "Smith;1,5;m",
        "Smith,2024-01-03,m",
        "Smith,m",
        "Smith,61,a;b",
        "61",
    ] {
        let others = row.replace("Smith", "Jones");
        std::fs::write(&dataset.path, format!("{row}\n{others}\n{others}\n")).unwrap();
        assert_fails(dataset.column_names(), &["line 1 looks like values"]);
    }
    std::fs::write(&dataset.path, "Smith,f,NA\nJones,f,61\n").unwrap();
    assert_fails(dataset.column_names(), &["line 1 looks like values"]);
    std::fs::write(&dataset.path, "sugar\n4,5\n5,25\n6\n").unwrap();
    assert_eq!(
        dataset.read_through().unwrap().columns[0].range,
        Some((4.5, 6.0))
    );
}

#[test]
fn sites_may_spell_a_level_differently() {
    let site = |one: &str, two: &str| table("arm", 12, |row| [one, two][row % 2].into());
    let tables = [
        site("10", "Placebo"),
        site("10.0", "placebo "),
        site("9", "010"),
        site("é", "e\u{301}"),
        site("900000000000207008", "900000000000207009"),
    ];
    let result = run("kind = 'describe'; categories = ['arm']", &tables).unwrap();
    assert_eq!(
        result["pooled"]["arm"]["counts"],
        serde_json::json!({"9": 6, "10": 18, "Placebo": 12, "é": 12, "900000000000207008": 6, "900000000000207009": 6})
    );
}

#[test]
fn a_folder_is_read_as_one_table_unless_it_holds_other_files() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, text: &str| std::fs::write(folder.path().join(name), text).unwrap();
    write("licensed-2023.csv", "age,sex\n50,1\n51,0\n");
    write("2024.TSV", "Sex\tAge\n1\t70\n");
    write("README.md", "");
    let dataset = Dataset::at(folder.path());
    let reading = dataset.read_through().unwrap();
    assert_eq!(
        (reading.rows, reading.columns[1].range),
        (3, Some((50.0, 70.0)))
    );

    write("Smith.csv", "age,sex\nold,1\n");
    let analysis = analysis("kind = 'describe'; columns = ['age']");
    let open = || Site::open("a", &analysis, &dataset, &Scratch::in_folder(folder.path()));
    assert_fails(open(), &["file 2 of 3: line 2"]);
    write("2025.xlsx", "");
    assert_fails(open(), &["nothing else"]);
}
