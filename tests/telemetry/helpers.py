from prometheus_client.parser import text_string_to_metric_families


def parse(text):
    """Gives {(name, label values...): value}, with the pool's name first. No series may come twice."""
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    found = {
        (name, labels.get("pool"), *(value for key, value in labels.items() if key != "pool")): value
        for name, labels, value, *_ in samples
        if name.startswith("syncpool")
    }
    assert len(found) == sum(sample.name.startswith("syncpool") for sample in samples)
    return found
