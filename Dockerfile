# Any image with Rust 1.95, a C compiler and glibc 2.34 or later.
ARG BUILDER=rust:1.95-bookworm

FROM ${BUILDER} AS build
WORKDIR /src
COPY Cargo.toml Cargo.lock ./
# Cargo wants the benchmarks that the manifest names, though it doesn't build them.
COPY benches benches
COPY src src
# Statically linked, so that the image holds nothing else. glibc has its DNS resolver built in.
RUN RUSTFLAGS="-C target-feature=+crt-static" CARGO_PROFILE_RELEASE_STRIP=symbols \
    cargo build --release --locked --target host-tuple \
    && cp target/*/release/messina /messina

FROM scratch
COPY --from=build /messina /messina
USER 9142:9142
ENTRYPOINT ["/messina"]
CMD ["run", "--kubernetes"]
