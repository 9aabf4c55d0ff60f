//! Reads a cluster's certificates, keys and password from their files, and again when they change.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::task::spawn_blocking;

use super::access::{Access, Target};
use super::spec::{LoginSpec, MetadataSpec, Secret};
use crate::config::read::{self, MAX_CREDENTIAL_BYTES};
use crate::config::{ClusterFiles, LoginFiles, MetadataFiles};
use crate::routing::{RejectionKind, RouteSpec};

/// Polling sees through the symlinks by which Kubernetes and certbot renew a file.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(PartialEq)]
struct Contents {
    login: Result<LoginSpec, String>,
    metadata: Option<Result<MetadataSpec, String>>,
}

/// Calls `apply` after the first reading, and after each change.
pub(super) async fn follow(files: ClusterFiles, target: Target, apply: impl Fn(Access)) {
    let mut access = Access::default();
    let mut last: Option<Contents> = None;
    loop {
        let files = files.clone();
        let reading = spawn_blocking(move || Contents {
            login: read_login(&files.login),
            metadata: files.metadata.as_ref().map(read_metadata),
        });
        if let Ok(contents) = reading.await
            && last.as_ref() != Some(&contents)
        {
            // An unchanged login keeps its connections.
            if last.as_ref().is_none_or(|last| last.login != contents.login) {
                access.set_login(&target, contents.login.as_ref());
            }
            if let Some(metadata) = &contents.metadata {
                access.set_metadata(&target, metadata.as_ref());
            }
            apply(access.clone());
            last = Some(contents);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// What `run` would report of these files, for `messina check`.
pub(crate) fn credential_faults(route: &RouteSpec, files: &ClusterFiles) -> Vec<RejectionKind> {
    let Some(target) = Target::of(route) else { return Vec::new() };
    let mut access = Access::default();
    access.set_login(&target, read_login(&files.login).as_ref());
    if let Some(metadata) = &files.metadata {
        access.set_metadata(&target, read_metadata(metadata).as_ref());
    }
    access.rejections(&target.domain).collect()
}

fn read_login(files: &LoginFiles) -> Result<LoginSpec, String> {
    Ok(LoginSpec {
        ca: read_optional(&files.ca)?,
        cert: read_optional(&files.cert)?,
        key: read_optional(&files.key)?,
        username: files.username.clone(),
        password: read_optional(&files.password)?,
        allow_unverified_password: files.allow_unverified_password,
    })
}

fn read_metadata(files: &MetadataFiles) -> Result<MetadataSpec, String> {
    Ok(MetadataSpec {
        cert: read_secret(&files.cert)?,
        key: read_secret(&files.key)?,
        client_ca: read_optional(&files.client_ca)?,
        port: files.port,
        datacenter: files.datacenter.clone(),
    })
}

fn read_optional(path: &Option<PathBuf>) -> Result<Option<Secret>, String> {
    path.as_deref().map(read_secret).transpose()
}

fn read_secret(path: &Path) -> Result<Secret, String> {
    let bytes = read::open(path).and_then(|file| {
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        read::read_to_end(&file, MAX_CREDENTIAL_BYTES)
    });
    bytes.map(|bytes| Secret(bytes.into())).map_err(|error| {
        // People paste a key where its path belongs.
        match path.to_str().filter(|text| text.contains("-----BEGIN")) {
            Some(_) => "give the path of a file, and not its contents".into(),
            None => format!("{}: {error}", path.display()),
        }
    })
}
