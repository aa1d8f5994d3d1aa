# docs/development/releasing.md says how this is checked.
ARG BUILDER=rust:1.95-bookworm

FROM $BUILDER AS build
ARG PROFILE=release
WORKDIR /src
COPY . .
RUN cargo install --locked --no-track --profile "$PROFILE" --path . --root /image/usr/local

# Only what the binary needs: its libraries and the CA roots. Debian's records of them are for scanners and licences.
WORKDIR /image
RUN set -eu; \
    libraries=$(ldd usr/local/bin/flagship | grep -o '/[^ ]*'); \
    cp --parents --dereference $libraries /etc/ssl/certs/ca-certificates.crt .; \
    mkdir -p var/lib/dpkg/status.d; \
    for package in libc6 libgcc-s1 ca-certificates; do \
        dpkg --status $package >var/lib/dpkg/status.d/$package; \
        install -D -m 644 /usr/share/doc/$package/copyright usr/share/doc/$package/copyright; \
    done; \
    install -D -m 644 /src/LICENSE usr/share/doc/flagship/LICENSE; \
    cp /etc/os-release etc/; \
    echo 'flagship:x:65532:65532::/nonexistent:/sbin/nologin' >etc/passwd; \
    echo 'flagship:x:65532:' >etc/group; \
    echo 'hosts: files dns' >etc/nsswitch.conf

FROM scratch
LABEL org.opencontainers.image.title=flagship org.opencontainers.image.licenses=Apache-2.0
COPY --from=build /image /
ENV PATH=/usr/local/bin
# A number, so that the kubelet can verify runAsNonRoot.
USER 65532:65532
EXPOSE 8080 8443 9443
ENTRYPOINT ["/usr/local/bin/flagship"]
CMD ["--help"]
