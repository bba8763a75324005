"""What a schedule became, as text and as one HTML page."""
