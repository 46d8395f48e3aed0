//! Stands before the `wasi:filesystem` calls that take a path: hides the state folder, and says why a call is refused.

use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use tokio::sync::Mutex;
use wasmtime::component::{Linker, Resource, WasmList};
use wasmtime::{Result, StoreContextMut};
use wasmtime_wasi::WasiView;
use wasmtime_wasi::filesystem::WasiFilesystemView;
use wasmtime_wasi::p2::FsResult;
use wasmtime_wasi::p2::bindings::filesystem::types::{
    Descriptor, DescriptorFlags, DirectoryEntryStream, ErrorCode, HostDescriptor, HostDirectoryEntryStream,
    NewTimestamp, OpenFlags, PathFlags,
};

use super::guest::Guest;
use super::private::Use;

/// The version that wasmtime-wasi defines. Plugins built for others link to it.
const INTERFACE: &str = "wasi:filesystem/types@0.2.12";

/// Held from a check to its call, so that no other plugin can change a link between the two.
static TURN: Mutex<()> = Mutex::const_new(());

type Dir = Resource<Descriptor>;
type Store<'a> = StoreContextMut<'a, Guest>;

fn following(how: PathFlags) -> Use {
    if how.contains(PathFlags::SYMLINK_FOLLOW) { Use::Follow } else { Use::Name }
}

fn returned<T>(result: FsResult<T>) -> Result<(Result<T, ErrorCode>,)> {
    Ok((match result {
        Ok(value) => Ok(value),
        Err(error) => Err(error.downcast()?),
    },))
}

impl Guest {
    fn directory(&mut self, dir: &Dir) -> Option<std::sync::Arc<std::fs::File>> {
        match self.ctx().table.get(dir) {
            Ok(Descriptor::Dir(dir)) => Some(dir.dir.clone()),
            _ => None,
        }
    }

    fn is_hidden(&mut self, dir: &Dir, path: &str, how: Use) -> bool {
        let (Some(dir), Some(hidden)) = (self.directory(dir), &self.folder.hidden) else { return false };
        let forbidden = hidden.forbids(dir.as_fd(), path, how);
        if forbidden {
            self.denial.note("allow.dir doesn't include the host's state folder".into());
        }
        forbidden
    }

    fn note_write(&self) {
        if self.folder.withholds {
            self.denial.withhold("write in allow.dir");
        } else if self.plugin.grants.dir_is_read_only {
            self.denial.note("Its folder is read-only. To let it write, remove `read-only` from allow.dir".into());
        }
    }
}

pub fn add_to_linker(linker: &mut Linker<Guest>) -> Result<()> {
    let mut types = linker.allow_shadowing(true).instance(INTERFACE)?;
    macro_rules! guard {
        ($method:ident($($argument:ident: $type:ty),*), $writes:expr, $($dir:ident / $path:ident: $how:expr),*) => {
            types.func_wrap_async(
                &format!("[method]descriptor.{}", stringify!($method).replace('_', "-")),
                |mut store: Store, ($($argument,)*): ($($type,)*)| {
                    Box::new(async move {
                        let guest = store.data_mut();
                        let _turn = if guest.folder.hidden.is_some() { Some(TURN.lock().await) } else { None };
                        if $(guest.is_hidden(&$dir, &$path, $how))||* {
                            return Ok((Err(ErrorCode::Access),));
                        }
                        if $writes {
                            guest.note_write();
                        }
                        returned(guest.filesystem().$method($($argument),*).await)
                    })
                },
            )?
        };
    }
    guard!(open_at(dir: Dir, how: PathFlags, path: String, open: OpenFlags, flags: DescriptorFlags),
        open.intersects(OpenFlags::CREATE | OpenFlags::TRUNCATE) || flags.contains(DescriptorFlags::WRITE),
        dir / path: following(how));
    guard!(stat_at(dir: Dir, how: PathFlags, path: String), false, dir / path: following(how));
    guard!(metadata_hash_at(dir: Dir, how: PathFlags, path: String), false, dir / path: following(how));
    guard!(readlink_at(dir: Dir, path: String), false, dir / path: Use::Name);
    guard!(create_directory_at(dir: Dir, path: String), true, dir / path: Use::Name);
    guard!(symlink_at(dir: Dir, target: String, path: String), true, dir / path: Use::Name);
    guard!(remove_directory_at(dir: Dir, path: String), true, dir / path: Use::Move);
    guard!(unlink_file_at(dir: Dir, path: String), true, dir / path: Use::Move);
    guard!(rename_at(dir: Dir, path: String, to_dir: Dir, to: String), true, dir / path: Use::Move, to_dir / to: Use::Move);
    guard!(link_at(dir: Dir, how: PathFlags, path: String, to_dir: Dir, to: String), true,
        dir / path: following(how), to_dir / to: Use::Name);
    guard!(set_times_at(dir: Dir, how: PathFlags, path: String, read: NewTimestamp, written: NewTimestamp), true,
        dir / path: following(how));

    // Straight from the plugin's memory. wasmtime-wasi would copy the bytes first.
    types.func_wrap("[method]descriptor.write", |mut store: Store, (file, bytes, at): (Dir, WasmList<u8>, u64)| {
        let file = match store.data_mut().ctx().table.get(&file)? {
            Descriptor::File(file) if file.perms.write_not_permitted() => return Ok((Err(ErrorCode::NotPermitted),)),
            Descriptor::File(file) => file.file.clone(),
            Descriptor::Dir(_) => return Ok((Err(ErrorCode::BadDescriptor),)),
        };
        returned(file.write_at(bytes.as_le_slice(&store), at).map(|count| count as u64).map_err(Into::into))
    })?;

    // A plugin that walks its folder must not stumble on one that it can't enter.
    types.func_wrap_async("[method]descriptor.read-directory", |mut store: Store, (dir,): (Dir,)| {
        Box::new(async move {
            let guest = store.data_mut();
            let name = guest.directory(&dir).and_then(|dir| guest.folder.hidden.as_ref()?.name_in(dir.as_fd()));
            let listing = guest.filesystem().read_directory(dir).await;
            match (&listing, name) {
                (Ok(listing), Some(name)) => guest.folder.unlisted.insert(listing.rep(), name),
                (Ok(listing), None) => guest.folder.unlisted.remove(&listing.rep()),
                (Err(_), _) => None,
            };
            returned(listing)
        })
    })?;
    let name = "[method]directory-entry-stream.read-directory-entry";
    types.func_wrap_async(name, |mut store: Store, (listing,): (Resource<DirectoryEntryStream>,)| {
        Box::new(async move {
            let guest = store.data_mut();
            loop {
                match guest.filesystem().read_directory_entry(Resource::new_borrow(listing.rep())).await {
                    Ok(Some(entry)) if guest.folder.unlisted.get(&listing.rep()) == Some(&entry.name) => {}
                    entry => return returned(entry),
                }
            }
        })
    })?;
    linker.allow_shadowing(false);
    Ok(())
}
