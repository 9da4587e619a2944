use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use memmap2::{Mmap, MmapMut};

use crate::{Error, Layout, linux};

/// A safetensors file mapped into memory, so that its tensors can be read without a copy.
#[derive(Debug)]
pub struct MappedModel {
    layout: Layout,
    map: Mmap,
}

#[allow(unsafe_code, reason = "mapping a file is what this type is for")]
impl MappedModel {
    /// Maps one file. Unless [`can_map`](Self::can_map) says so, it reads all of it into memory instead.
    ///
    /// # Safety
    ///
    /// Nothing may write to or truncate the file while it is mapped. A site promises that of the model in a task.
    pub unsafe fn open(path: &Path) -> Result<Self, Error> {
        let (source, layout) = crate::open::open_safetensors(path)?;
        let map = if Self::can_map(path) {
            // SAFETY: the caller promises that the file does not change, and its length was just checked.
            unsafe { Mmap::map(&source.file) }
        } else {
            read_whole(&source.file)
        };
        let map = map.map_err(|error| Error::read(path, error))?;
        Ok(Self { layout, map })
    }

    /// Whether a mapping of this file outlasts its removal. On a shared file system such as NFS it does not.
    pub fn can_map(path: &Path) -> bool {
        linux::is_local(path)
    }

    /// What it holds.
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// A tensor's bytes. They are aligned for its dtype if the layout is one that [`Layout::new`] made.
    pub fn data(&self, name: &str) -> Option<&[u8]> {
        let info = self.layout.tensor(name)?;
        self.map
            .get((self.layout.data_start() + info.offset) as usize..)?
            .get(..info.bytes as usize)
    }
}

fn read_whole(file: &File) -> io::Result<Mmap> {
    let mut memory = MmapMut::map_anon(file.metadata()?.len() as usize)?;
    file.read_exact_at(&mut memory, 0)?;
    memory.make_read_only()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_has_been_read_outlasts_its_file() {
        let file = tempfile::tempfile().unwrap();
        file.write_all_at(b"tensors", 0).unwrap();
        let memory = read_whole(&file).unwrap();
        file.set_len(0).unwrap();
        assert_eq!(&memory[..], b"tensors");
    }
}
