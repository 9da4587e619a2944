//! What stands for a rounded change.

/// In place of a group's step, which is a `bf16`: its values are given exactly.
pub(super) const EXACT: u16 = u16::MAX;
/// The step of a group that has not changed. It has no levels.
pub(super) const UNCHANGED: u16 = 0;
pub(super) const BF16_INFINITY: u16 = 0x7f80;

/// All that the holder of the starting model needs to make the rounded one.
#[derive(Default)]
pub(crate) struct Codes {
    /// One for each group. That of a sparse group is its larger size, which its smaller and its count of levels follow.
    pub(crate) steps: Vec<u16>,
    /// For each value of the groups that have a step, or each that moves in a sparse one: how far it moves.
    pub(crate) levels: Vec<i8>,
    /// For each level of a sparse group: how many values before it stay as they are.
    pub(crate) gaps: Vec<u8>,
    /// The bytes of exact groups, and of tensors that have no groups.
    pub(crate) exact: Vec<u8>,
}

/// What is left of some [`Codes`].
#[cfg(feature = "net")]
pub(crate) struct Unused<'a> {
    pub(crate) is_sparse: bool,
    pub(crate) steps: &'a [u16],
    pub(crate) levels: &'a [i8],
    pub(crate) gaps: &'a [u8],
    pub(crate) exact: &'a [u8],
}
