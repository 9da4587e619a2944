//! "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak (1998), from the UCI Machine Learning
//! Repository under CC BY 4.0. `digits.csv` is the 1,797 images that scikit-learn ships, unchanged: each line has 64
//! pixels from 0 to 16, and then the digit.

use std::ops::RangeInclusive;

pub(crate) const PIXELS: usize = 64;
pub(crate) const DIGITS: usize = 10;
/// Which digits each site has.
pub(crate) const SITES: [(&str, RangeInclusive<usize>); 3] =
    [("site-1", 0..=3), ("site-2", 4..=6), ("site-3", 7..=9)];

pub(crate) struct Image {
    /// From -1 to 1.
    pub(crate) pixels: [f32; PIXELS],
    pub(crate) digit: usize,
    /// Whether it is kept for testing.
    is_held_out: bool,
}

fn all() -> impl Iterator<Item = Image> {
    let lines = include_str!("digits.csv").lines().enumerate();
    lines.map(|(index, line)| {
        let mut numbers = line.split(',').map(|it| it.parse::<u8>().unwrap_or(0));
        Image {
            pixels: std::array::from_fn(|_| f32::from(numbers.next().unwrap_or(0)) / 8.0 - 1.0),
            digit: numbers.next().unwrap_or(0).into(),
            is_held_out: index % 5 == 0,
        }
    })
}

pub(crate) fn held_out() -> Vec<Image> {
    all().filter(|image| image.is_held_out).collect()
}

/// Its images for training, and those that it holds out.
pub(crate) fn of_site(site: &str) -> (Vec<Image>, Vec<Image>) {
    let own = SITES.into_iter().find(|(name, _)| *name == site);
    let has = |image: &Image| {
        own.as_ref()
            .is_some_and(|(_, digits)| digits.contains(&image.digit))
    };
    all().filter(has).partition(|image| !image.is_held_out)
}
