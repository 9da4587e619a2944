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
}

/// Every image, and whether it is one of those held out for testing.
fn all() -> impl Iterator<Item = (Image, bool)> {
    include_str!("digits.csv")
        .lines()
        .enumerate()
        .map(|(index, line)| {
            let mut numbers = line
                .split(',')
                .map(|number| number.parse::<u8>().unwrap_or(0));
            let pixels =
                std::array::from_fn(|_| f32::from(numbers.next().unwrap_or(0)) / 8.0 - 1.0);
            (
                Image {
                    pixels,
                    digit: numbers.next().unwrap_or(0).into(),
                },
                index % 5 == 0,
            )
        })
}

pub(crate) fn held_out() -> Vec<Image> {
    all()
        .filter_map(|(image, held_out)| held_out.then_some(image))
        .collect()
}

pub(crate) fn of_site(site: &str) -> Vec<Image> {
    at_site(site, false)
}

pub(crate) fn held_out_at(site: &str) -> Vec<Image> {
    at_site(site, true)
}

fn at_site(site: &str, is_for_testing: bool) -> Vec<Image> {
    let has = |digit| {
        SITES
            .iter()
            .any(|(name, digits)| *name == site && digits.contains(&digit))
    };
    all()
        .filter(|(image, held_out)| *held_out == is_for_testing && has(image.digit))
        .map(|(image, _)| image)
        .collect()
}
