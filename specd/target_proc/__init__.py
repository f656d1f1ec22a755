"""The target process: schedules sequences, runs the target model and verifies draft tokens."""
