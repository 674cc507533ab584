"""What the processes that stay running share: their children, their Events and their HTTP side."""
