"""The sources of draft tokens. `base` defines their protocols, and `registry` lists them."""
