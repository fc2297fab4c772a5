"""The study: proposes trials, races the finalists, simplifies the winner and confirms its gain."""
