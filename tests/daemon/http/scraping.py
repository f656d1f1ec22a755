"""Reads a daemon's metrics as Prometheus would."""

from prometheus_client.parser import text_string_to_metric_families

from tests.support.serving import send_http_request


def scrape_metrics(url):
    """Return the value of each sample, keyed by its name and the values of its labels other than the common ones."""
    status_code, text = send_http_request(f"{url}/metrics")
    assert status_code == 200
    values = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            label_values = [value for name, value in sample.labels.items() if name not in ("model_name", "engine")]
            values[" ".join([sample.name, *label_values])] = sample.value
    return values
