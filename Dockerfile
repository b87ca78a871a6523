# docker build --tag floodmark .
FROM rust:1.95-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends libclang-dev libkrb5-dev
WORKDIR /source
COPY . .
RUN cargo install --profile dist --locked --features kerberos --path . --root /usr/local

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl libgssapi-krb5-2 \
    && rm -r /var/lib/apt/lists/* \
    && useradd --uid 1000 --user-group --no-create-home floodmark
COPY deploy/image/ /
COPY deploy/entrypoint /usr/local/bin/entrypoint
# Group 0 may write too, for deployments that choose another user, such as Bitnami's 1001. Testcontainers edits the
# scripts in /etc/confluent/docker.
RUN mkdir --parents /var/lib/kafka/data /bitnami/kafka/data /etc/kafka/secrets /opt/kafka/bin \
    && chown --recursive floodmark:0 /var/lib/kafka /bitnami /etc/confluent/docker /etc/kafka \
    && chmod --recursive g=u /var/lib/kafka /bitnami /etc/confluent/docker /etc/kafka \
    && for name in kafka-storage kafka-server-start; do \
        ln --symbolic $name /usr/local/bin/$name.sh && ln --symbolic /usr/local/bin/$name /opt/kafka/bin/$name.sh || exit; \
    done
COPY --from=build /usr/local/bin/floodmark /usr/local/bin/floodmark
USER 1000:1000
# /bitnami/kafka is not declared as a volume, because that would hide a volume that is mounted at /bitnami.
VOLUME /var/lib/kafka/data
WORKDIR /var/lib/kafka/data
EXPOSE 9092 8092
ENTRYPOINT ["entrypoint"]
CMD ["serve"]
