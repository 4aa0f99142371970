"""Named pins in the front end: reading them, and answering the requests that name them."""
