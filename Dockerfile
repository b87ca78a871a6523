# docker build --tag floodmark .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo install --profile dist --locked --path . --root /usr/local

FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -r /var/lib/apt/lists/* \
    && useradd --uid 1000 --user-group --no-create-home floodmark \
    && install --directory --owner floodmark --group floodmark /var/lib/kafka/data
COPY --from=build /usr/local/bin/floodmark /usr/local/bin/floodmark
COPY deploy/entrypoint /usr/local/bin/entrypoint
USER 1000:1000
VOLUME /var/lib/kafka/data
WORKDIR /var/lib/kafka/data
EXPOSE 9092 8092
ENTRYPOINT ["entrypoint"]
CMD ["serve"]
