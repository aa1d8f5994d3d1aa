//! Compiles `proto/` with protox, so that building needs no protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    #[cfg(feature = "argocd")]
    {
        let mut compiler = protox::Compiler::new(["proto"])?;
        let files =
            ["auth", "eventstream", "flagship", "logs", "terminal", "version"].map(|name| format!("{name}.proto"));
        compiler.include_imports(true).open_files(files)?;
        let descriptors = std::path::Path::new(&std::env::var("OUT_DIR")?).join("descriptors.bin");
        std::fs::write(descriptors, compiler.encode_file_descriptor_set())?;
        tonic_prost_build::configure()
            .build_transport(false)
            .bytes(".flagship")
            .bytes(".principal")
            .bytes(".terminalstreamapi")
            .codec_path("crate::link::proto::Lenient")
            .include_file("wire.rs")
            .compile_fds(compiler.file_descriptor_set())?;
    }
    Ok(())
}
