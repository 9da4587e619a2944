//! Lets tests compare the manual's tables with the code.

use std::fs;
use std::path::Path;

/// Checks that the first table under a `heading` of a reference `page` has each of `keys` once in its first column, and no other.
pub(crate) fn assert_lists(
    page: &str,
    heading: &str,
    keys: impl IntoIterator<Item = impl ToString>,
) {
    let reference = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/reference");
    let text = fs::read_to_string(reference.join(page)).unwrap();
    let (_, section) = text.split_once(&format!("# {heading}\n")).unwrap();
    let is_row = |line: &&str| line.starts_with('|');
    let rows = section.lines().skip_while(|line| !is_row(line));
    let first_cells = rows
        .take_while(is_row)
        .flat_map(|row| row.split('|').nth(1));
    let quoted = first_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
    let mut listed = Vec::from_iter(quoted.map(|key| key.trim_matches(['[', ']'])));
    let mut keys = Vec::from_iter(keys.into_iter().map(|key| key.to_string()));
    listed.sort_unstable();
    keys.sort();
    assert_eq!(listed, keys);
}
