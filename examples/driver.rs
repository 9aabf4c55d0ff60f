//! The Rust snippet of docs/drivers.md. Run it where a stand-in cluster's `bundle.yaml` is.

use scylla::client::session_builder::CloudSessionBuilder;
use scylla::cloud::CloudTlsProvider;

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let session = CloudSessionBuilder::new("bundle.yaml", CloudTlsProvider::Rustls023)?
        .disallow_shard_aware_port(true)
        .build()
        .await?;

    for _ in 0..100 {
        let answer = session.query_unpaged("SELECT host_id, sni FROM rig.whoami", ()).await?;
        let (node, name): (uuid::Uuid, String) = answer.into_rows_result()?.single_row()?;
        println!("{node} {name}");
    }
    Ok(())
}
