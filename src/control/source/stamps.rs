//! Tells from their metadata that files have not changed, which costs far less than reading them.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

/// A file that changed this recently may change again within one tick of its file system's clock.
const SETTLING_SECONDS: i64 = 3;
/// Files are read this often whatever their metadata says, which shows no failed read and may be cached.
const TRUSTED_SECONDS: i64 = 60;

/// A file's device, inode, size and time of change. `None` if it cannot be found.
type Stamp = Option<(u64, u64, u64, i64, i64)>;

#[derive(Default)]
pub struct Stamps {
    paths: Vec<PathBuf>,
    /// Empty until the files have settled.
    last: Vec<Stamp>,
    read_at: i64,
}

impl Stamps {
    pub fn of(paths: Vec<PathBuf>) -> Self {
        Self { paths, ..Self::default() }
    }

    /// Whether the files may differ from what was read after the last call. `now` is in seconds
    /// since 1970.
    pub fn may_have_changed(&mut self, now: i64) -> bool {
        let stamp = |path: &PathBuf| {
            let file = fs::metadata(path).ok()?;
            Some((file.dev(), file.ino(), file.size(), file.ctime(), file.ctime_nsec()))
        };
        let stamps = Vec::from_iter(self.paths.iter().map(stamp));
        let is_trusted = (0..TRUSTED_SECONDS).contains(&(now - self.read_at));
        let is_same = is_trusted && !stamps.is_empty() && stamps == self.last;
        if !is_same {
            self.read_at = now;
        }
        let is_settled = stamps.iter().flatten().all(|stamp| now - stamp.3 >= SETTLING_SECONDS);
        self.last = if is_settled { stamps } else { Vec::new() };
        !is_same
    }

    /// Makes the next call of [`Self::may_have_changed`] say yes.
    pub fn forget(&mut self) {
        self.last.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_until_it_has_settled_and_again_after_any_change() {
        let folder = lab::Folder::new();
        let path = PathBuf::from(folder.write("config", "one"));
        let now = jiff::Timestamp::now().as_second();
        let mut stamps = Stamps::of(vec![path.clone()]);
        assert!(stamps.may_have_changed(now) && stamps.may_have_changed(now));

        let changes: [&dyn Fn(); 5] = [
            &|| {},
            &|| fs::write(&path, "in place").unwrap(),
            &|| drop(folder.write("config", "replaced")),
            &|| fs::remove_file(&path).unwrap(),
            &|| drop(folder.write("config", "back")),
        ];
        for change in changes {
            change();
            assert_eq!([(); 2].map(|()| stamps.may_have_changed(now + 600)), [true, false]);
        }
        assert!(stamps.may_have_changed(now + 600 + TRUSTED_SECONDS));
    }
}
