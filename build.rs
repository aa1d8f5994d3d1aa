//! Compiles `proto/` with protox, so that building needs no protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    #[cfg(feature = "link")]
    compile_protos()?;
    Ok(())
}

#[cfg(feature = "link")]
fn compile_protos() -> Result<(), Box<dyn std::error::Error>> {
    let mut files = vec!["auth.proto", "eventstream.proto", "flagship.proto"];
    if cfg!(feature = "argocd") {
        files.extend(["logs.proto", "terminal.proto", "version.proto"]);
    }
    let mut compiler = protox::Compiler::new(["proto"])?;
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
    Ok(())
}
