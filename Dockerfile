# `make image` makes the same image with no container engine.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo build --locked --release --bin fleetgate
RUN scripts/image-files.sh target/release/fleetgate /image

FROM scratch
COPY --from=build /image /
USER 65532:65532
EXPOSE 8443 8080
ENTRYPOINT ["/usr/bin/fleetgate"]
