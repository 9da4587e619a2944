exec "$ADD"
