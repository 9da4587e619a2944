//! What a job's trainer runs with at this site: its image, and the packages that it requires.

use anyhow::{Result, ensure};
use fedferry_job::app::Native;
use fedferry_job::software::Versions;
use fedferry_launch::{Image, installed_versions};
use tokio::runtime::Handle;

use crate::site::{Site, Software};

/// It blocks while it asks Python. It does not [`check`] what that has.
pub(super) fn find(site: &Site, native: &Native) -> Result<Software> {
    if native.analysis.is_some() {
        return Ok(Software::default());
    }
    let image = choose_image(site, native)?;
    let mut versions = Versions::new();
    if !native.requires.is_empty() {
        let python = site.launcher.python(image.as_ref())?;
        versions = Handle::current().block_on(installed_versions(python, &native.requires))?;
    }
    Ok(Software { image, versions })
}

fn choose_image(site: &Site, native: &Native) -> Result<Option<Image>> {
    // Only real sites have images, and `run` has said so.
    if site.options.run_output.is_some() {
        return Ok(None);
    }
    site.images.choose(native.image.as_deref())
}

/// Names all that the job requires and the `software` lacks.
pub(super) fn check(software: &Software, native: &Native) -> Result<()> {
    let lacks = native.requires.iter();
    let lacks = Vec::from_iter(lacks.filter_map(|it| it.lack(&software.versions)));
    let place = match &software.image {
        Some(image) => format!("the site's image {}", image.name),
        None => "the site's Python".into(),
    };
    ensure!(
        lacks.is_empty(),
        "{place} lacks {}; have that installed there, or change requires",
        lacks.join(", ")
    );
    Ok(())
}
