from numbers import Real

from jsonargparse import ArgumentParser

from lit_vision.config.serialization import dump_plain_values


class Device:
    pass


def test_abstractly_typed_numbers_are_kept_and_default_objects_are_omitted():
    parser = ArgumentParser()
    parser.add_argument("--degrees", type=Real)
    parser.add_argument("--device", type=Device)
    namespace = parser.parse_object({"degrees": 30, "device": Device()})
    assert dump_plain_values(parser, namespace) == {"degrees": 30}
