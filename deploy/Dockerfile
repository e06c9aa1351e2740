# Two routes to the same image:
#
#   docker build -f deploy/Dockerfile -t pullgate .    compiles in a Rust image
#   scripts/build-image                                takes a binary built on this machine, and pulls nothing

FROM scratch AS runtime
ENV PULLGATE_CONTAINER=true
# Any other UID works too: the data directory is writable by group 0, which runtimes give to unknown users.
USER 65532:0
VOLUME /var/lib/registry
# pullgate listens on 5001 too, but k3d takes only a registry with a single port.
EXPOSE 5000
HEALTHCHECK --interval=10s --timeout=5s --start-period=5s CMD ["/bin/pullgate", "healthcheck"]
ENTRYPOINT ["/bin/pullgate"]
CMD ["serve"]

# This stage stays above the Rust one, because the classic builder runs every stage that precedes its target.
FROM runtime AS prebuilt
COPY root/ /
COPY --chown=65532:0 state/ /var/lib/

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN scripts/build-image --stage /image

FROM runtime
COPY --from=build /image/root/ /
COPY --from=build --chown=65532:0 /image/state/ /var/lib/
