//! Saying how the names of two models differ.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};

use crate::{Dtype, Layout, TensorInfo};

/// How many parts a prefix may have. Each costs a pass over all the names.
const MAX_PREFIX_PARTS: usize = 16;

impl Layout {
    /// Whether the tensors of `expected` that it lacks seem to be here under other names, if only by a prefix.
    ///
    /// It is a guess from names and shapes, good for advice and not for matching tensors.
    pub fn looks_renamed_from(&self, expected: &Layout) -> bool {
        let extra = names_only_in(self, expected);
        let missing = names_only_in(expected, self);
        common_prefix(&extra, &missing).is_some()
            || common_prefix(&missing, &extra).is_some()
            || renamed_pair(self, expected).is_some()
    }
}

/// How many names each side has alone, and any prefix or renaming that explains it. `owner` is what has the `expected` ones.
pub(crate) fn describe(layout: &Layout, expected: &Layout, owner: &str) -> String {
    let extra = names_only_in(layout, expected);
    let missing = names_only_in(expected, layout);
    let counts = format!(
        "names only in {owner}: {}, only in this: {}",
        missing.len(),
        extra.len()
    );
    let remedy = "take the state of the model itself, not of a wrapper such as DistributedDataParallel or torch.compile";
    match (
        common_prefix(&extra, &missing),
        common_prefix(&missing, &extra),
    ) {
        (Some(prefix), _) => {
            format!("({counts}); its names have the prefix {prefix:?}, so remove that, or {remedy}")
        }
        (_, Some(prefix)) => format!(
            "({counts}); its names lack the prefix {prefix:?}, so add that, or remove it from {owner}"
        ),
        _ => match renamed_pair(layout, expected) {
            Some(Pair { old, new }) => format!(
                "({counts}); the tensors look renamed: {old:?} in {owner} may be {new:?} in this. \
                 Start from a model saved with the names that the trainer has; in transformers, \
                 save_pretrained(..., save_original_format=False) writes the names as they are in memory"
            ),
            None => format!("({counts})"),
        },
    }
}

/// How a tensor differs in shape, or else in dtype, from the one that `owner` has under its name.
pub(crate) fn of_tensor(has: &TensorInfo, want: &TensorInfo, owner: &str) -> String {
    let name = &has.name;
    if has.shape == want.shape {
        format!(
            "{name:?} has the dtype {}, but {} in {owner}",
            has.dtype, want.dtype
        )
    } else {
        format!(
            "{name:?} has the shape {:?}, but {:?} in {owner}",
            has.shape, want.shape
        )
    }
}

/// Sorted.
fn names_only_in<'a>(layout: &'a Layout, other: &Layout) -> Vec<&'a str> {
    let names = layout.tensors().iter().map(|tensor| tensor.name.as_str());
    let mut names: Vec<_> = names.filter(|name| other.tensor(name).is_none()).collect();
    names.sort_unstable();
    names
}

/// The prefix with which all of `short` are among `long`, or all of `long` come from `short`. Tied tensors may be on
/// one side only.
fn common_prefix<'a>(long: &[&'a str], short: &[&str]) -> Option<&'a str> {
    let first = long.first()?;
    let ends = first.match_indices(['.', '/']).map(|(index, _)| index + 1);
    let ends = ends.take(MAX_PREFIX_PARTS);
    ends.map(|end| &first[..end]).find(|prefix| {
        let stripped = long.iter().filter_map(|name| name.strip_prefix(prefix));
        let matches = stripped
            .filter(|name| short.binary_search(name).is_ok())
            .count();
        matches > 0 && matches == long.len().min(short.len())
    })
}

/// Two names that seem to be of one tensor.
struct Pair<'a> {
    old: &'a str,
    new: &'a str,
}

/// What a tensor keeps when it is renamed.
#[derive(PartialEq, Eq, Hash)]
struct Form<'a> {
    shape: &'a [u64],
    /// None for any float, since a trainer may load a model in another precision.
    dtype: Option<Dtype>,
}

impl<'a> Form<'a> {
    fn of(tensor: &'a TensorInfo) -> Self {
        let is_float = tensor.dtype == Dtype::BF16 || tensor.dtype.name().starts_with('F');
        Self {
            shape: &tensor.shape,
            dtype: (!is_float).then_some(tensor.dtype),
        }
    }
}

/// The tensors of one form.
#[derive(Default)]
struct Group<'a> {
    missing: Vec<&'a str>,
    extra: Vec<&'a str>,
    /// Whether both sides have one under the same name.
    has_shared: bool,
}

impl Group<'_> {
    fn paired(&self) -> usize {
        self.missing.len().min(self.extra.len())
    }

    fn unpaired(&self) -> usize {
        self.missing.len().abs_diff(self.extra.len())
    }

    /// A tensor without a partner may be tied to another, if both sides have one of its form.
    fn is_on_both_sides(&self) -> bool {
        self.has_shared || self.paired() > 0
    }
}

/// An example of the renaming, if the tensors that each side has alone correspond in form.
fn renamed_pair<'a>(layout: &'a Layout, expected: &'a Layout) -> Option<Pair<'a>> {
    let groups = groups_by_form(layout, expected);
    let paired: usize = groups.iter().map(Group::paired).sum();
    let unpaired: usize = groups.iter().map(Group::unpaired).sum();
    // Tied tensors are few. Many without a partner mean that one side is only a part of the model.
    if unpaired > paired || !groups.iter().all(Group::is_on_both_sides) {
        return None;
    }
    // The fewer there are to choose from, the likelier the pair is a true one.
    let smallest = groups
        .iter()
        .filter(|group| group.paired() > 0)
        .min_by_key(|group| (group.extra.len(), group.missing.iter().min()))?;
    let old = smallest.missing.iter().min()?;
    let new = most_like(old, &smallest.extra)?;
    Some(Pair { old, new })
}

fn groups_by_form<'a>(layout: &'a Layout, expected: &'a Layout) -> Vec<Group<'a>> {
    let mut groups: HashMap<Form, Group> = HashMap::new();
    for tensor in expected.tensors() {
        let group = groups.entry(Form::of(tensor)).or_default();
        match layout.tensor(&tensor.name) {
            Some(_) => group.has_shared = true,
            None => group.missing.push(&tensor.name),
        }
    }
    for tensor in layout.tensors() {
        if expected.tensor(&tensor.name).is_none() {
            let group = groups.entry(Form::of(tensor)).or_default();
            group.extra.push(&tensor.name);
        }
    }
    groups.into_values().collect()
}

/// The one of `others` that has the most words of `name`, and of those the first by name.
fn most_like<'a>(name: &str, others: &[&'a str]) -> Option<&'a str> {
    let wanted: HashSet<_> = words(name).collect();
    let likeness = |other| words(other).filter(|word| wanted.contains(word)).count();
    let others = others.iter().copied();
    others.min_by_key(|other| (Reverse(likeness(other)), *other))
}

fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(['.', '/', '_'])
}
