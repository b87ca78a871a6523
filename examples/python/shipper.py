"""A service that reads orders and ships them, in a careless version and a correct one.

Any error ends the service. It is then started again, and goes on from its committed offset.
"""

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, Producer


def commit_first(consumer: Consumer, producer: Producer, order: Message) -> None:
    """If shipping fails, the order is already committed, and nobody reads it again."""
    consumer.commit(message=order, asynchronous=False)
    ship(producer, order)


def ship_first(consumer: Consumer, producer: Producer, order: Message) -> None:
    """If either step fails, the order is read again. It may be shipped twice, but it is never lost."""
    ship(producer, order)
    consumer.commit(message=order, asynchronous=False)


def ship(producer: Producer, order: Message) -> None:
    errors: list[KafkaError | None] = []
    producer.produce("shipments", order.value(), on_delivery=lambda error, _: errors.append(error))
    producer.flush()
    if errors[0] is not None:
        raise KafkaException(errors[0])
