#![doc = include_str!("../README.md")]

mod analysis;
mod dataset;
mod error;
mod level;
mod matrix;
mod messages;
mod outcome;
mod pool;
mod rows;
mod site;

pub use analysis::{Analysis, Family, Kind};
pub use dataset::{ColumnReading, Dataset, FileReading, Reading};
pub use error::{Error, ErrorKind};
pub use level::Level;
pub use messages::{Answer, Answers, Question};
pub use outcome::{
    Categories, Coefficient, Count, Curve, Curves, Description, Figures, Fit, Numbers, Outcome,
    Quartile, RowCounts, RowUse, Summary, Table, Tables,
};
pub use pool::conduct;
pub use rows::Scratch;
pub use site::Site;
