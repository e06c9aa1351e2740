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

# The classic builder runs every stage above its target. So this one must come before the Rust one, and must
# succeed in any context.
FROM runtime AS prebuilt
COPY . /

FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN scripts/build-image --stage /image

FROM runtime
COPY --from=build /image/ /
