"""What all protocols share in writing a reply and sending it to the client."""
